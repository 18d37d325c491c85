from array import array

from scheduler.cache.kinds import PAGED
from scheduler.config import SchedulerConfig
from scheduler.policy import Scheduler
from scheduler.speculation import Speculation
from tests.scheduler.fakes import Guesser, PagedRunner, continuation, drain, make, sequence, step


def run(drafter, count=1):
    scheduler = Scheduler(SchedulerConfig({PAGED: 999}, block_size=4), Speculation(drafter, 8))
    arrivals = [sequence([index], 200) for index in range(count)]
    drain(scheduler, PagedRunner(4), *arrivals)
    assert arrivals[0].listener.tokens == continuation([0], 200)
    return scheduler.stats


def test_good_drafts_grow_and_save_steps():
    stats = run(Guesser(0))
    assert stats.accepted_tokens == stats.draft_tokens
    assert stats.steps < 30


def test_bad_drafts_back_off():
    stats = run(Guesser(1))
    assert (stats.accepted_tokens, stats.steps) == (0, 200)
    assert stats.draft_tokens < 15


def test_a_drafter_that_raises_fails_its_own_sequence_alone():
    class Picky(Guesser):
        def propose(self, sequence, limit):
            if sequence.tokens[0] == 1:
                raise RuntimeError("no draft")
            return super().propose(sequence, limit)

    released = []
    config = SchedulerConfig({PAGED: 999}, block_size=4)
    scheduler = Scheduler(config, Speculation(Picky(0), 8), released.append)
    good, bad = (sequence([index], 50, context=index) for index in range(2))
    drain(scheduler, PagedRunner(4), good, bad)
    assert (good.listener.tokens, bad.listener.finishes) == (continuation([0], 50), ["error"])
    assert (released, scheduler.cache.pools["blocks"].in_use) == ([1, 0], 0)


def test_a_compute_bound_batch_drafts_nothing():
    assert run(Guesser(0), count=8).draft_tokens == 0


class FakeGuide:
    """Drafts what it is given. It cannot foresee the token after a 2."""

    def __init__(self):
        self.sequence = None
        self.guess = array("i")

    def look_ahead(self, wanted):
        self.guess = wanted.guess

    def draft(self):
        return self.guess

    @property
    def is_foreseeable(self):
        return self.sequence.tokens[-1] != 2


def test_a_draft_is_dropped_from_where_its_masks_may_be_wrong():
    scheduler, runner = make(Speculation(Guesser(0), 8))
    guide = FakeGuide()
    guide.sequence = guided = sequence([0], 100, guide=guide)
    scheduler.add(guided)
    while not guided.finished:
        before = len(guided.tokens)
        step(scheduler, runner)
        assert 2 not in guided.tokens[before:-1]
    assert guided.listener.tokens == continuation([0], 100)
    assert 0 < scheduler.stats.accepted_tokens < scheduler.stats.draft_tokens
