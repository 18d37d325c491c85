from gateway.serving.engine_share import EngineShare
from scheduler.stats import Stats


def test_the_earliest_holder_reports_and_the_next_goes_on_from_there():
    first = EngineShare()
    second = EngineShare(first)
    assert [share.part_of(Stats(steps=5)).steps for share in (first, second)] == [5, 0]
    # As in a reload.
    first.held_again().leave(Stats(steps=6))
    assert [share.part_of(Stats(steps=7)).steps for share in (first, second)] == [7, 0]
    first.leave(Stats(steps=7))
    assert second.part_of(Stats(steps=9)).steps == 2
