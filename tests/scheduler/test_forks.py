"""Prompts that fork from one input compute that input once, wherever in a block it ends."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler.cache.forks import mark_forks
from scheduler.policy import Scheduler
from scheduler.sequence import Finish
from tests.scheduler.fakes import continuation, drain, fail_a_step, make, sequence, step

WINDOW = {"window": 6, "window_blocks": 64}
QUESTIONS = [[3 + number] * 14 for number in range(10)]


def siblings(shared, endings, **options):
    sequences = [sequence([*shared, *ending], 1, **options) for ending in endings]
    mark_forks(sequences, 4)
    return sequences


def assert_right(sequences):
    for each in sequences:
        assert each.listener.tokens == continuation(each.tokens[: each.prompt_length], 1)


@pytest.mark.parametrize("length", [40, 41, 42, 43])
@pytest.mark.parametrize("groups", [{}, WINDOW])
def test_no_token_is_computed_twice_and_the_forks_share_a_step(length, groups):
    scheduler, runner = make(**groups)
    asked = siblings([1] * length, QUESTIONS)
    drain(scheduler, runner, *asked)
    assert_right(asked)
    assert scheduler.stats.computed_tokens == length + 10 * 14
    assert len(runner.steps) <= 2


def test_a_recurrent_state_is_kept_at_the_edge_before_the_fork():
    scheduler, runner = make(states=32)
    asked = siblings([1] * 43, QUESTIONS)
    drain(scheduler, runner, *asked)
    assert_right(asked)
    assert scheduler.stats.computed_tokens == 40 + 10 * (3 + 14)


def test_a_runner_that_cannot_copy_shares_whole_blocks():
    scheduler, runner = make()
    scheduler = Scheduler(scheduler.config)
    asked = siblings([1] * 43, QUESTIONS)
    drain(scheduler, runner, *asked)
    assert_right(asked)
    assert scheduler.stats.computed_tokens == 40 + 10 * (3 + 14)


def test_a_run_that_ends_in_the_forks_block_is_computed_once():
    scheduler, runner = make(**WINDOW)
    asked = siblings([1] * 43, QUESTIONS, whole_runs=[range(5, 42)])
    drain(scheduler, runner, *asked)
    assert_right(asked)
    assert scheduler.stats.computed_tokens == 43 + 10 * 14


tokens = st.lists(st.integers(0, 1), min_size=1, max_size=11)
families = st.tuples(tokens, st.lists(tokens, min_size=1, max_size=5))


@settings(max_examples=150)
@given(
    events=st.lists(families | st.sampled_from(["step", "step", "abort", "oom"]), max_size=12),
    blocks=st.integers(6, 20),
    window=st.sampled_from([0, 2, 6]),
    budget=st.integers(2, 24),
)
def test_forks_stay_right_in_a_small_cache(events, blocks, window, budget):
    scheduler, runner = make(
        blocks=blocks, window=window, window_blocks=blocks, max_num_batched_tokens=budget
    )
    asked = []
    for event in events:
        if event == "step":
            step(scheduler, runner)
        elif event == "oom":
            fail_a_step(scheduler, runner, event, blocks)
        elif event == "abort":
            for each in list(scheduler.running)[:1]:
                scheduler.finish(each, Finish.ABORT)
        else:
            for each in siblings(*event):
                asked.append(each)
                scheduler.add(each)
    drain(scheduler, runner)
    assert_right([each for each in asked if each.listener.finishes == [Finish.LENGTH]])
    assert all(pool.in_use == 0 for pool in scheduler.cache.pools.values())
