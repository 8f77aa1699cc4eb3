"""The scheduler and its cache, with no model."""

from random import Random

import pytest

from einloom._engine.cache_size import PoolSize
from einloom._engine.kinds import FULL_PAGES, RecurrentSlots, WindowPages
from einloom._engine.scheduler import StepLimits
from einloom._ops.paged import PAGE
from tests.support.paper_engine import SLOTS, Job, PaperEngine, guesses


def random_machine(random, pages):
    """Each pool has from the very least that one job needs to plenty."""

    def size(least):
        total = least + random.choice([0, 0, 1, 2, 5, 30])
        return PoolSize(total, random.randint(0, total))

    windows = [WindowPages(window) for window in random.sample([1, 2, 16, 17, 18, 40, 500], random.randint(0, 2))]
    pools = {kind: size(min(kind.behind + 1, pages)) for kind in windows}
    if random.random() < 0.6:
        pools[SLOTS] = size(1)
    draft_kinds, context = None, random.choice([30, 48, 10**6, 10**6])
    if random.random() < 0.5:
        draft_kinds = [FULL_PAGES, *windows[:1]]
        if random.random() < 0.7:
            draft_kinds.append(RecurrentSlots(context, of_draft_model=True))
            pools[draft_kinds[-1]] = size(1)
    limits = {name: random.choice([1, 3, 20, 64]) for name in vars(StepLimits())}
    return PaperEngine(pages, random.randint(1, pages), pools, draft_kinds, context, **limits)


@pytest.mark.parametrize("seed", range(100))
def test_every_job_that_fits_alone_ends_and_reads_only_its_own_past(seed):
    random = Random(seed)
    pages = random.choice([1, 2, 5, 9, 40])
    machine, jobs, texts = random_machine(random, pages), [], [random.choices(range(3), k=150)]

    def drafts(job):
        if machine.draft and random.random() < 0.5:
            return random.randint(0, 5)
        return guesses(job, random.choice([0, 0, 0, 1, 4, 17]), random.choice([0, 0, 1, 3]))

    for _ in range(150):
        jobs = [job for job in jobs if job.left]
        if random.random() < 0.3:
            length = random.randint(1, min(pages * PAGE - 1, 140))
            shared = random.choice(texts[-4:])[: random.choice([length, random.randint(0, length)])]
            prompt = (shared + random.choices(range(3), k=length))[:length]
            new = random.randint(1, min(pages * PAGE - length, 40))
            jobs += machine.add(Job(prompt, new, random.choice([b"", b"", b"a"]), scores=random.random() < 0.2))
            jobs[-1].is_stream = random.random() < 0.5
            texts.append(jobs[-1].tokens)
        if jobs and random.random() < 0.2:
            random.choice(jobs).is_paused = random.random() < 0.5
        if jobs and random.random() < 0.05:
            machine.scheduler.remove(jobs.pop(random.randrange(len(jobs))))
        assert bool(machine.step(drafts)) == any(not job.is_paused for job in jobs)
    for job in jobs:
        job.is_paused = False
    most_steps = sum(len(job.tokens) + job.left for job in jobs) * 3
    while any(job.left for job in jobs):
        most_steps -= 1
        assert machine.step(drafts) and most_steps
    assert [pool.held for pool in machine.cache.pools.values()] == [0] * len(machine.cache.pools)


def test_a_prefix_is_reused_in_whole_pages_within_its_scope():
    machine, prompt = PaperEngine(), list(range(3 * PAGE))
    assert machine.reused(prompt) == 0
    assert machine.reused([*prompt, 7]) == 3 * PAGE
    assert machine.reused(prompt) == 2 * PAGE  # the last token must run for its logits
    assert machine.reused([*prompt[: PAGE + 3], *[0] * 40]) == PAGE
    assert machine.reused([9, *prompt[1:]]) == 0
    assert machine.reused(prompt, scope=b"adapter") == 0
    assert machine.reused(prompt, scores=True) == 0


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    machine, (a, b, c) = PaperEngine(pages=6), ([token] * (2 * PAGE + 1) for token in range(3))
    assert [machine.reused(prompt) for prompt in (a, b, a, c)] == [0, 0, 2 * PAGE, 0]
    assert machine.reused(a) == 2 * PAGE and machine.reused(b) == PAGE


def test_old_prefixes_do_not_fill_more_than_the_kept_pages():
    machine = PaperEngine(pages=50, kept=6)
    for token in range(20):
        machine.finish(Job([token] * 40))
    assert machine.cache.full_pages.used == 6
    machine.finish(Job([99] * (30 * PAGE)))
    assert machine.cache.full_pages.used == 30


def test_prompts_that_arrive_together_compute_what_they_share_once():
    assert PaperEngine().finish(*(Job([*range(10 * PAGE), last]) for last in range(8))) == 10 * PAGE + 8


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt():
    machine, stream = PaperEngine(), Job([1, 2], new=9)
    stream.is_stream = True
    machine.add(stream)
    machine.step()
    long, short = machine.add(Job([3] * 1000), Job([4] * 20))
    assert machine.step() == {stream: 1, long: 44, short: 20}
    machine.scheduler.remove(stream)
    assert machine.step() == {long: 512}


def test_short_jobs_do_not_overtake_one_that_waits_for_pages():
    machine = PaperEngine(pages=4)
    first, large = machine.add(Job([1], new=5), Job([2] * (4 * PAGE - 1)))
    for _ in range(5):
        machine.add(Job([3], new=5))
        assert machine.step() == {first: 1}
    assert large in machine.step()


def test_a_paused_job_gives_up_its_pages_and_later_goes_on():
    machine = PaperEngine(pages=3)
    (paused,) = machine.add(Job([1] * 40, new=3))
    machine.step()
    paused.is_paused = True
    machine.finish(Job([2] * 20))
    paused.is_paused = False
    assert machine.step() == {paused: 41 - PAGE}


def test_drafts_take_no_page_from_another_job():
    machine = PaperEngine(pages=3)
    first, second = machine.add(Job([1] * 10, new=30), Job([2] * 10, new=30))
    machine.step()
    assert [machine.scheduler.room_for_drafts(job, 12) for job in (first, second)] == [12, PAGE - 11]
