from types import SimpleNamespace

import pytest

from tests.scheduler.fakes import Guesser, continuation, drain, make, sequence, step


@pytest.mark.parametrize("kind", [{}, {"states": 8}, {"window": 6, "window_blocks": 20}])
def test_every_decode_is_promised_and_the_reply_is_cached(kind):
    scheduler, runner = make(run_ahead_after=1, **kind)
    drain(scheduler, runner, first := sequence([0, 1], 40), sequence([2], 40))
    assert first.listener.tokens == continuation([0, 1], 40)
    assert runner.rows_ahead == 2 * 39
    drain(scheduler, runner, next_turn := sequence([*first.tokens, 1], 1))
    assert next_turn.listener.cached == 40


def test_promises_start_once_they_would_have_paid_for_a_newcomer():
    scheduler, runner = make(run_ahead_after=330)
    scheduler.add(sequence([0, 1], 100))
    for _ in range(2):
        promised = runner.rows_ahead
        for _ in range(15):
            step(scheduler, runner)
        assert 0 < runner.rows_ahead - promised <= 6
        scheduler.add(sequence([2, 2, 2], 1))


def test_a_sequence_whose_next_token_depends_on_the_host_is_not_promised():
    scheduler, runner = make(run_ahead_after=1)
    guide = SimpleNamespace(look_ahead=lambda wanted: None, is_foreseeable=True)
    masked = sequence([0], 9, guide=guide)
    held = sequence([1], 9, awaits=lambda: None)
    penalised = sequence([3], 9, may_run_ahead=False)
    drain(scheduler, runner, masked, held, penalised, sequence([2], 9))
    assert runner.rows_ahead == 8


def test_promises_give_way_to_drafts():
    scheduler, runner = make(Guesser(0), run_ahead_after=1)
    drain(scheduler, runner, own := sequence([0], 200))
    assert own.listener.tokens == continuation([0], 200)
    assert scheduler.stats.steps < 30
