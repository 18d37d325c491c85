"""No client keeps another from its share of the seats, the blocks or a step's tokens."""

from collections import Counter
from concurrent.futures import Future

import pytest

from scheduler.thread import EngineThread
from tests.scheduler.fakes import continuation, drain, sequence, step
from tests.scheduler.test_policy import make


def many(count, prompt, max_tokens, **client):
    return [sequence(prompt, max_tokens, **client) for _ in range(count)]


def run(scheduler, runner, arrivals, steps):
    for each in arrivals:
        scheduler.add(each)
    for _ in range(steps):
        step(scheduler, runner)
    return Counter(each.share_id for each in scheduler.running)


def assert_all_finish_right(scheduler, runner, sequences):
    drain(scheduler, runner)
    for each in sequences:
        prompt = each.tokens[: each.prompt_length]
        assert each.listener.tokens == continuation(prompt, each.max_tokens)


@pytest.mark.parametrize("kind", ["tenant", "request_id"])
def test_batch_slots_are_shared_evenly(kind):
    scheduler, runner = make(blocks=999, max_num_seqs=9)
    first, second, third = (many(9, [0], 40, **{kind: name}) for name in "abc")
    assert run(scheduler, runner, first, 2) == {"a": 9}
    assert run(scheduler, runner, second, 1) == {"a": 8, "b": 1}
    assert run(scheduler, runner, third, 12) == {"a": 3, "b": 3, "c": 3}
    assert scheduler.stats.preemptions == 6
    assert_all_finish_right(scheduler, runner, first + second + third)


def test_a_clients_requests_count_together():
    scheduler, runner = make(blocks=999, max_num_seqs=4)
    run(
        scheduler,
        runner,
        [sequence([0], 40, tenant="a", request_id=str(n)) for n in range(8)],
        1,
    )
    assert run(scheduler, runner, many(4, [1], 40, tenant="b"), 5) == {"a": 2, "b": 2}


def test_clients_with_one_sequence_each_never_preempt_one_another():
    scheduler, runner = make(blocks=999, max_num_seqs=2)
    drain(scheduler, runner, *(sequence([0], 9, request_id=str(number)) for number in range(6)))
    assert scheduler.stats.preemptions == 0


@pytest.mark.parametrize("twins", [1, 2])
def test_blocks_are_taken_from_the_client_with_the_most(twins):
    """With twins, a prompt's blocks come free only when both have given way."""
    scheduler, runner = make(blocks=20 + 4 * twins)
    greedy = [each for n in range(4) for each in many(twins, [n] * 21, 3, tenant="a")]
    assert run(scheduler, runner, greedy, 1) == {"a": 4 * twins}
    late = many(1, [9] * 21, 3, tenant="b")
    assert run(scheduler, runner, late, 1) == {"a": 3 * twins, "b": 1}
    assert_all_finish_right(scheduler, runner, greedy + late)


def test_a_growing_cache_preempts_the_client_with_the_most():
    scheduler, runner = make(blocks=8)
    arrivals = [*(sequence([n] * 8, 8, tenant="a") for n in range(3))]
    run(scheduler, runner, arrivals, 0)
    assert run(scheduler, runner, many(1, [9] * 8, 8, tenant="b"), 2) == {"a": 1, "b": 1}


def test_a_prompt_that_does_not_fit_holds_up_others_only_if_its_client_has_nothing_running():
    scheduler, runner = make(blocks=12)
    run(
        scheduler,
        runner,
        [sequence([0] * 17, 9, tenant="a"), sequence([2], 9, tenant="b")],
        1,
    )
    large, small = sequence([1] * 40, 1, tenant="a"), sequence([3], 2, tenant="b")
    assert run(scheduler, runner, [large, small], 1) == {"a": 1, "b": 2}
    starving = sequence([4] * 40, 1, tenant="c")
    assert "d" not in run(scheduler, runner, [starving, sequence([5], 2, tenant="d")], 1)
    assert_all_finish_right(scheduler, runner, [large, small, starving])


def test_a_short_prompt_shares_the_steps_of_a_long_one_and_its_twin_waits():
    scheduler, runner = make(blocks=999, max_num_batched_tokens=16)
    long, twin = (sequence([0] * 400, 1, request_id=name) for name in "ab")
    run(scheduler, runner, [long], 1)
    run(scheduler, runner, [twin, short := sequence([1] * 20, 1, request_id="c")], 3)
    assert runner.steps[1:] == [[8, 8], [8, 8], [4, 12]]
    assert (short.finished, twin.admitted) == (True, False)
    assert_all_finish_right(scheduler, runner, [long, twin, short])
    assert twin.listener.cached == 396


def test_room_that_was_made_for_a_long_prompt_is_kept_for_it():
    scheduler, runner = make(blocks=999, max_num_seqs=4, max_num_batched_tokens=16)
    run(
        scheduler,
        runner,
        [*many(3, [0], 99, request_id="a"), sequence([1] * 400, 1, request_id="b")],
        2,
    )
    assert run(scheduler, runner, [sequence([2] * 400, 1, request_id="c")], 9) == {"a": 2, "b": 1}
    assert scheduler.stats.preemptions == 1


def held_after_its_first_token(future):
    held = sequence([0], 3, awaits=lambda: future if held.generated == 1 else None)
    return held


def test_a_sequence_sits_steps_out_until_what_it_awaits_is_there():
    scheduler, runner = make()
    held, free = held_after_its_first_token(mask := Future()), sequence([1], 9)
    run(scheduler, runner, [held, free], 5)
    assert (held.generated, free.generated) == (1, 5)
    mask.set_result(None)
    assert_all_finish_right(scheduler, runner, [held, free])


@pytest.mark.parametrize(("fails", "finish"), [(False, "length"), (True, "error")])
def test_an_engine_with_only_held_sequences_sleeps_until_woken(fails, finish, monkeypatch):
    (scheduler, runner), mask, empty = make(), Future(), Future()
    schedule = scheduler.schedule

    def watched():
        # A second empty step would raise, and so stop the engine.
        if not (step := schedule()) and not mask.done():
            empty.set_result(None)
        return step

    monkeypatch.setattr(scheduler, "schedule", watched)
    engine, held = EngineThread(scheduler, runner), held_after_its_first_token(mask)
    try:
        engine.submit([held])
        empty.result(60)
        mask.set_exception(ValueError()) if fails else mask.set_result(None)
        assert held.listener.done.wait(60)
        assert (held.listener.finishes, engine.alive) == ([finish], True)
    finally:
        engine.stop()
