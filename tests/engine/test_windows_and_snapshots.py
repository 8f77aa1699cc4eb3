"""What the cache keeps of windows and of recurrent states, and what that saves. No model runs."""

import pytest

from einloom._engine.cache_size import PoolSize
from einloom._engine.kinds import WindowPages
from einloom._ops.paged import PAGE
from tests.support.paper_engine import SLOTS, Job, PaperEngine, guesses

WINDOW = WindowPages(64)
SYSTEM = list(range(10 * PAGE + 5))

each_kind = pytest.mark.parametrize("pools", [{WINDOW: 40}, {SLOTS: 12}, {WINDOW: 40, SLOTS: 12}], ids=len)


def text(token, length):
    return [token] * length


@each_kind
def test_a_repeated_prompt_and_the_next_turn_go_on_from_their_last_pages(pools):
    machine, first = PaperEngine(200, pools=pools), Job(SYSTEM, new=900)
    machine.finish(first)
    assert machine.reused(SYSTEM) == 10 * PAGE
    assert machine.reused(first.tokens + text(7, 30)) == (len(first.tokens) - 1) // PAGE * PAGE
    assert machine.reused(SYSTEM + text(8, 30)) == 10 * PAGE  # as when a template drops the reasoning


@each_kind
def test_a_turn_that_leaves_out_the_end_of_the_last_prompt_finds_the_fork_before_it(pools):
    machine, first = PaperEngine(200, pools=pools), Job([*SYSTEM[: 10 * PAGE], 1, 1], new=900)
    first.expect_fork(len(first.tokens) - 8)
    machine.finish(first)
    assert machine.reused(SYSTEM[: 10 * PAGE - 2] + text(8, 30)) == 9 * PAGE


@each_kind
def test_the_place_where_two_prompts_part_is_kept_for_the_third(pools):
    machine = PaperEngine(400, pools=pools)
    assert [machine.reused(SYSTEM + text(user, 700)) for user in range(4)] == [0, 0, 10 * PAGE, 10 * PAGE]


def test_a_window_that_was_passed_lately_serves_the_second_prompt_too():
    machine = PaperEngine(pools={WINDOW: 100})
    assert [machine.reused(SYSTEM + text(user, 300)) for user in range(2)] == [0, 10 * PAGE]


@each_kind
@pytest.mark.parametrize("own", [0, 50], ids=["samples of one prompt", "one system prompt"])
def test_prompts_that_arrive_together_compute_what_they_share_once(pools, own):
    jobs = [Job(SYSTEM + text(user, own), new=3) for user in range(5)]
    assert PaperEngine(pools=pools, prompt_tokens=48).finish(*jobs) == 10 * PAGE + 5 * (5 + own + 2)


@pytest.mark.parametrize("slots", [PoolSize(3, 3), PoolSize(6, 6), PoolSize(30, 4)], ids=str)
def test_a_system_prompt_outlasts_the_snapshots_of_all_who_share_it(slots):
    jobs = [Job(SYSTEM + text(user, 40), new=40) for user in range(40)]
    PaperEngine(400, pools={SLOTS: slots}).finish(*jobs)
    assert [job.reused for job in jobs[1:]] == [10 * PAGE] * 39


def test_a_long_text_holds_a_window_and_a_chunk_and_touches_little_more():
    machine = PaperEngine(1000, pools={WINDOW: 1000}, prompt_tokens=128)
    pool, (job,) = machine.cache.pools[WINDOW], machine.add(Job(text(1, 5000), new=100))
    while job.left:
        machine.step()
        assert pool.held <= 4 + 1
    assert pool.used <= 64 + 2 * 4 + 128 // PAGE


def test_a_long_text_does_not_evict_the_window_where_another_ended():
    machine = PaperEngine(1000, pools={WINDOW: 30}, prompt_tokens=128)
    assert [machine.reused(prompt) for prompt in (SYSTEM, text(1, 3000), SYSTEM)] == [0, 0, 10 * PAGE]


def test_chunks_shrink_to_the_windowed_pages_that_there_are():
    machine = PaperEngine(pools={WINDOW: 6})
    (job,) = machine.add(Job(text(1, 200)))
    assert [machine.step()[job] for _ in range(5)] == [96, 32, 32, 32, 8]


def test_a_long_answer_leaves_two_snapshots_and_touches_four_slots():
    machine = PaperEngine(pools={SLOTS: 50})
    machine.finish(Job(SYSTEM, new=500))
    assert machine.cache.pools[SLOTS].idle == 2 and machine.cache.pools[SLOTS].used <= 4


def test_slots_bound_how_many_run_and_leave_some_for_snapshots():
    machine = PaperEngine(pools={SLOTS: 9})
    machine.add(*(Job([user], new=5) for user in range(20)))
    assert len(machine.step()) == 6


@each_kind
@pytest.mark.parametrize(("steps", "computed"), [(2, 200), (34, 330)], ids=["in its prompt", "in its answer"])
def test_a_preempted_job_goes_on_from_its_last_full_page(pools, steps, computed):
    machine = PaperEngine(pools=pools, prompt_tokens=100)
    (job,) = machine.add(Job(text(1, 299), new=99))
    for _ in range(steps):
        machine.step()
    assert job.computed == computed
    machine.scheduler.suspend(job)
    assert machine.scheduler.plan()[0].start == computed // PAGE * PAGE


def test_accepted_drafts_are_replayed_only_after_a_rejected_one_and_beside_the_next_drafts():
    machine = PaperEngine(pools={SLOTS: 4})
    (job,) = machine.add(Job([1], new=99))
    rounds = [(3, 0), (2, 1), (0, 2), (9, 1), (0, 0)]  # how many guesses are right, and how many follow those
    ran = [machine.step(lambda job, own=own: guesses(job, *own))[job] for own in rounds]
    assert ran == [1 + 3, 1 + 3, 2 + 1 + 2, 1 + 10, 2 + 1] and len(job.tokens) == 20  # the last from a page's end


def test_drafts_take_no_slot_that_a_job_holds():
    machine = PaperEngine(pools={SLOTS: 1})
    (job,) = machine.add(Job([1], new=9))
    assert machine.step(lambda job: guesses(job, 3, 0)) == {job: 1}
