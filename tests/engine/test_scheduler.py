"""The scheduler and its pages, with no model: a slot holds the tokens that led to it."""

from random import Random

import pytest

from einloom._engine.cache import StateCache
from einloom._engine.cache_size import CacheSize, PoolSize
from einloom._engine.kinds import FULL_PAGES
from einloom._engine.scheduler import Scheduler, StepLimits
from einloom._engine.sequences import Scheduled
from einloom._ops.paged import PAGE


class Job(Scheduled):
    is_paused = False

    def __init__(self, prompt, new=1, scope=b"", scores=False):
        super().__init__(list(prompt), 0 if scores else len(prompt) - 1, scope)
        self.left, self.scores = len(prompt) if scores else new, scores


class Machine:
    def __init__(self, pages=100, kept=None, **limits):
        self.pages, self.limits, self.slots = pages, StepLimits(**limits), {}
        self.scheduler = Scheduler(StateCache(CacheSize({FULL_PAGES: PoolSize(pages, kept or pages)}, 0)), self.limits)

    def add(self, *jobs):
        for job in jobs:
            self.scheduler.add(job)
        return jobs

    def step(self):
        """Checks that each chunk finds its own past in its pages. Gives each job's count of tokens."""
        chunks = self.scheduler.plan()
        assert len(chunks) <= self.limits.sequences
        for job, start, ids, _ in chunks:
            assert ids and ids == job.tokens[start : start + len(ids)]
            for position in range(start, start + len(ids)):
                self.slots[self.place(job, position)] = job.scope, job.tokens[: position + 1]
        for chunk in chunks:
            job = chunk.sequence
            assert all(self.slots[self.place(job, at)] == (job.scope, job.tokens[: at + 1]) for at in range(chunk.stop))
            assert chunk.stop - chunk.rows == min(job.first_wanted, chunk.stop)
            job.first_wanted, job.left = job.first_wanted + chunk.rows, job.left - chunk.rows
            if chunk.rows and not job.scores:
                job.tokens.append(sum(job.tokens) % 3)
            self.scheduler.cache.advance(job, chunk.stop)
            if not job.left:
                self.scheduler.remove(job)
        return {chunk.sequence: len(chunk.ids) for chunk in chunks}

    def place(self, job, position):
        assert job.pages[position // PAGE] < self.scheduler.cache.full_pages.used <= self.pages
        return job.pages[position // PAGE], position % PAGE

    def finish(self, job):
        self.add(job)
        while job.left:
            assert self.step()
        return job.reused


@pytest.mark.parametrize("seed", range(60))
def test_every_job_that_fits_alone_ends_and_reads_only_its_own_past(seed):
    random = Random(seed)
    pages = random.choice([1, 2, 5, 9, 40])
    limits = {name: random.choice([1, 3, 20, 64]) for name in vars(StepLimits())}
    machine, jobs, stem = Machine(pages, random.randint(1, pages), **limits), [], random.choices(range(3), k=150)
    for _ in range(150):
        jobs = [job for job in jobs if job.left]
        if random.random() < 0.3:
            length = random.randint(1, min(pages * PAGE - 1, 140))
            prompt = (stem[: random.randint(0, length)] + random.choices(range(3), k=length))[:length]
            new = random.randint(1, min(pages * PAGE - length, 40))
            jobs += machine.add(Job(prompt, new, random.choice([b"", b"a"]), scores=random.random() < 0.2))
            jobs[-1].is_stream = random.random() < 0.5
        if jobs and random.random() < 0.2:
            random.choice(jobs).is_paused = random.random() < 0.5
        if jobs and random.random() < 0.05:
            machine.scheduler.remove(jobs.pop(random.randrange(len(jobs))))
        assert bool(machine.step()) == any(not job.is_paused for job in jobs)
    for job in jobs:
        job.is_paused = False
    while any(job.left for job in jobs):
        assert machine.step()
    assert machine.scheduler.cache.full_pages.available == pages


def test_a_prefix_is_reused_in_whole_pages_within_its_scope():
    machine, prompt = Machine(), list(range(3 * PAGE))
    assert machine.finish(Job(prompt)) == 0
    assert machine.finish(Job([*prompt, 7])) == 3 * PAGE
    assert machine.finish(Job(prompt)) == 2 * PAGE  # the last token must run for its logits
    assert machine.finish(Job([*prompt[: PAGE + 3], *[0] * 40])) == PAGE
    assert machine.finish(Job([9, *prompt[1:]])) == 0
    assert machine.finish(Job(prompt, scope=b"adapter")) == 0
    assert machine.finish(Job(prompt, scores=True)) == 0


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    machine, (a, b, c) = Machine(pages=6), ([token] * (2 * PAGE + 1) for token in range(3))
    assert [machine.finish(Job(prompt)) for prompt in (a, b, a, c)] == [0, 0, 2 * PAGE, 0]
    assert machine.finish(Job(a)) == 2 * PAGE and machine.finish(Job(b)) == PAGE


def test_old_prefixes_do_not_fill_more_than_the_kept_pages():
    machine = Machine(pages=50, kept=6)
    for token in range(20):
        machine.finish(Job([token] * 40))
    assert machine.scheduler.cache.full_pages.used == 6
    machine.finish(Job([99] * (30 * PAGE)))
    assert machine.scheduler.cache.full_pages.used == 30


def test_prompts_that_arrive_together_compute_what_they_share_once():
    machine = Machine()
    jobs, tokens = machine.add(*(Job([*range(10 * PAGE), last]) for last in range(8))), 0
    while any(job.left for job in jobs):
        tokens += sum(machine.step().values())
    assert tokens == 10 * PAGE + 8


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt():
    machine, stream = Machine(), Job([1, 2], new=9)
    stream.is_stream = True
    machine.add(stream)
    machine.step()
    long, short = machine.add(Job([3] * 1000), Job([4] * 20))
    assert machine.step() == {stream: 1, long: 44, short: 20}
    machine.scheduler.remove(stream)
    assert machine.step() == {long: 512}


def test_short_jobs_do_not_overtake_one_that_waits_for_pages():
    machine = Machine(pages=4)
    first, large = machine.add(Job([1], new=5), Job([2] * (4 * PAGE - 1)))
    for _ in range(5):
        machine.add(Job([3], new=5))
        assert machine.step() == {first: 1}
    assert large in machine.step()


def test_a_paused_job_gives_up_its_pages_and_later_goes_on():
    machine = Machine(pages=3)
    (paused,) = machine.add(Job([1] * 40, new=3))
    machine.step()
    paused.is_paused = True
    machine.finish(Job([2] * 20))
    paused.is_paused = False
    assert machine.step() == {paused: 41 - PAGE}


def test_drafts_take_no_page_from_another_job():
    machine = Machine(pages=3)
    first, second = machine.add(Job([1] * 10, new=30), Job([2] * 10, new=30))
    machine.step()
    assert [machine.scheduler.room_for_drafts(job, 12) for job in (first, second)] == [12, PAGE - 11]
