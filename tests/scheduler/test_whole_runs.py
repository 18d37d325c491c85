"""No schedule may cut a run of tokens that see each other."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from scheduler.cache.kinds import Windowed
from scheduler.lookup import PromptLookup
from scheduler.sequence import Finish
from tests.scheduler.fakes import FAULTS, continuation, drain, fail_a_step, make, sequence, step

LONGEST_RUN = 9
# A picture is a run of this token, and text is of the others.
PLACEHOLDER = 7
pieces = st.lists(st.integers(0, 1), min_size=1, max_size=5) | st.sampled_from([2, 6, LONGEST_RUN])
requests = st.fixed_dictionaries(
    {
        "shared": st.integers(0, 3),
        "own": st.lists(pieces, min_size=1, max_size=3),
        "max_tokens": st.integers(0, 12),
        "tenant": st.sampled_from("abc"),
        "score_from": st.none() | st.integers(0, 25),
    }
)
events = st.lists(
    requests | st.sampled_from(["step", "step", "step", "abort", "fail", "oom", "lost"]),
    max_size=30,
)


def with_pictures(parts, max_tokens, **options):
    """A number among the `parts` is a picture of so many tokens. The context has their runs."""
    prompt, runs = [], []
    for part in parts:
        if isinstance(part, int):
            runs.append(range(len(prompt), len(prompt) + part))
        prompt += [PLACEHOLDER] * part if isinstance(part, int) else part
    hashes = [(run.start, str(len(run)).encode()) for run in runs]
    return sequence(
        prompt, max_tokens, context=runs, whole_runs=runs, media_hashes=hashes, **options
    )


def check_schedules(scheduler):
    """Make every step prove that it cuts no run, and that it is empty only with nothing to do."""
    schedule = scheduler.schedule

    def checked():
        slices = schedule()
        assert slices or not (scheduler.running or scheduler.waiting)
        for piece in slices:
            inside = {position for run in piece.context for position in run[1:]}
            assert not inside & {piece.start, piece.end}
        return slices

    scheduler.schedule = checked


@seed(0)
@settings(max_examples=300)
@given(
    events,
    st.integers(14, 24),
    st.integers(LONGEST_RUN, 30),
    st.integers(1, 6),
    st.sampled_from([None, PromptLookup()]),
    st.just(0) | st.integers(1, 14),
    st.sampled_from([0, 1]),
)
def test_no_schedule_cuts_a_run(script, blocks, budget, seats, lookup, window, ahead):
    scheduler, runner = make(
        lookup,
        blocks=blocks,
        max_num_batched_tokens=budget,
        max_num_seqs=seats,
        window=window,
        window_blocks=Windowed(window).most_blocks(budget, 4) + blocks % 5,
        run_ahead_after=ahead,
    )
    check_schedules(scheduler)
    added = []
    for event in script:
        if isinstance(event, dict):
            options = dict(event)
            parts = [[1] * 5, 6, [0] * 3][: options.pop("shared")] + options.pop("own")
            added.append(with_pictures(parts, **options))
            scheduler.add(added[-1])
        elif event == "step":
            step(scheduler, runner)
        elif event in FAULTS:
            fail_a_step(scheduler, runner, event, blocks_left=14)
        elif added:
            scheduler.finish(added[len(added) // 2], Finish.ABORT)
    drain(scheduler, runner)

    assert not any(pool.in_use for pool in scheduler.cache.pools.values())
    assert all(sum(rows) <= budget and all(rows) for rows in runner.steps)
    for each in added:
        [reason] = each.listener.finishes
        expected = continuation(list(each.tokens[: each.prompt_length]), each.max_tokens)
        count = len(expected) if reason == Finish.LENGTH else len(each.listener.tokens)
        assert each.listener.tokens == expected[:count]


@pytest.mark.parametrize(("text", "cached"), [(1, 4), (2, 16)])
def test_a_prefix_that_ends_inside_a_run_is_resumed_before_it(text, cached):
    scheduler, runner = make()
    drain(scheduler, runner, with_pictures([[0] * 5, 9, [0] * 9], 1))
    drain(scheduler, runner, later := with_pictures([[0] * 5, 9, [0] * text, [1] * 4], 1))
    assert later.listener.cached == cached


def test_a_run_goes_beyond_the_pace_of_a_stream():
    scheduler, runner = make(blocks=200)
    scheduler.add(with_pictures([[0]], 50))
    step(scheduler, runner)
    drain(scheduler, runner, with_pictures([[0] * 3, 256, [1] * 2], 1))
    assert runner.steps[1:4] == [[1, 3], [1, 256], [1, 2]]


def test_a_run_as_large_as_a_step_waits_for_the_decodes_and_no_newcomer_passes_it():
    scheduler, runner = make(max_num_batched_tokens=9)
    scheduler.add(with_pictures([[0]], 3))
    scheduler.add(with_pictures([[1], 9, [1]], 1))
    step(scheduler, runner)
    drain(scheduler, runner, with_pictures([[0, 1]], 1))
    assert runner.steps == [[1, 1], [1], [1], [9], [1, 2]]


def test_a_run_that_does_not_fit_in_memory_alone_fails():
    scheduler, _ = make()
    scheduler.add(picture := with_pictures([9, [1]], 1))
    for rows in (10, 9):
        assert [piece.end for piece in scheduler.schedule()] == [rows]
        scheduler.retry_smaller(MemoryError())
    assert picture.listener.finishes == [Finish.ERROR]
