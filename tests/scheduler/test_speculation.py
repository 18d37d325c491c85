import random
from array import array

import pytest

from scheduler.cache.kinds import PAGED
from scheduler.config import SchedulerConfig
from scheduler.policy import Scheduler
from scheduler.sequence import Match
from scheduler.speculation import MOST_SEQUENCES, Speculation
from tests.scheduler.fakes import Guesser, PagedRunner, continuation, drain, make, sequence, step

NOTHING = Match(0, array("i"))


class FindsNothing(Guesser):
    def __init__(self):
        pass

    def find(self, sequence, limit):
        return NOTHING


def run(lookup, count=1, **options):
    scheduler, runner = make(lookup, blocks=9999, **options)
    arrivals = [sequence([index], 200) for index in range(count)]
    drain(scheduler, runner, *arrivals)
    assert arrivals[0].listener.tokens == continuation([0], 200)
    return scheduler.stats, runner


def test_good_drafts_grow_and_save_steps():
    stats, _ = run(Guesser(0))
    assert stats.accepted_tokens == stats.draft_tokens
    assert stats.steps < 30


def test_bad_drafts_back_off():
    stats, _ = run(Guesser(1))
    assert (stats.accepted_tokens, stats.steps) == (0, 200)
    assert stats.draft_tokens < 15


def test_a_compute_bound_batch_drafts_nothing():
    stats, _ = run(Guesser(0), count=MOST_SEQUENCES)
    assert stats.draft_tokens == 0


@pytest.mark.parametrize("kind", [{}, {"states": 64}, {"window": 6, "window_blocks": 999}])
def test_sequences_share_a_drafters_passes(kind):
    stats, runner = run(FindsNothing(), count=2, is_wrong=lambda position: False, **kind)
    assert stats.accepted_tokens == stats.draft_tokens
    assert stats.steps < 60
    assert runner.drafter.passes.count(2) > 0.9 * len(runner.drafter.passes)


def test_a_bad_drafter_rests_and_is_tried_again():
    stats, runner = run(FindsNothing(), is_wrong=lambda position: position < 60)
    assert stats.draft_tokens - stats.accepted_tokens < 30
    assert stats.steps < 140
    assert sum(runner.drafter.passes) == stats.draft_tokens


def test_a_long_match_needs_no_drafter():
    stats, runner = run(Guesser(0, length=32), is_wrong=lambda position: False)
    assert stats.steps < 30
    assert not runner.drafter.passes


class RightByChance(Guesser):
    def __init__(self, chance):
        self.chance, self.draw = chance, random.Random(0)

    def find(self, sequence, limit):
        tokens = continuation(sequence.tokens, limit)
        return Match(32, array("i", [t + (self.draw.random() > self.chance) for t in tokens]))


def rows_of_each_step(lookup, seconds_of_rows):
    """Run on a machine whose steps vary by a fifth, and whose speed halves over time."""
    scheduler, runner = make(lookup, blocks=9999)
    scheduler.add(own := sequence([0], 1200))
    noise = random.Random(1)
    while not own.finished:
        results = runner.execute(scheduler.schedule())
        seconds = seconds_of_rows(sum(runner.steps[-1]))
        scheduler.pace(seconds * noise.lognormvariate(0, 0.2) * (1 + own.generated / 1200))
        scheduler.commit(results)
        scheduler.look_ahead()
    return [rows for [rows] in runner.steps]


MACHINES = {
    "rows are free": lambda rows: 1,
    "four rows are free": lambda rows: max(1, rows / 4),
    "each row reads other experts": lambda rows: 0.3 + 0.7 * rows,
    "bound by computing": lambda rows: rows,
}


@pytest.mark.parametrize("chance", [0.4, 0.85])
@pytest.mark.parametrize("machine", MACHINES)
def test_drafts_come_near_the_best_length_for_the_machine(machine, chance):
    seconds_of_rows = MACHINES[machine]

    def expected_rate(steps):
        tokens = sum(chance**position for rows in steps for position in range(rows))
        return tokens / sum(map(seconds_of_rows, steps))

    best = max(expected_rate([rows]) for rows in range(1, 33))
    assert expected_rate(rows_of_each_step(RightByChance(chance), seconds_of_rows)) > 0.85 * best


def test_a_lookup_that_raises_fails_its_own_sequence_alone():
    class Picky(Guesser):
        def find(self, sequence, limit):
            if sequence.tokens[0] == 1:
                raise RuntimeError("no draft")
            return super().find(sequence, limit)

    released = []
    config = SchedulerConfig({PAGED: 999}, block_size=4)
    scheduler = Scheduler(config, Speculation(Picky(0)), released.append)
    good, bad = (sequence([index], 50, context=index) for index in range(2))
    drain(scheduler, PagedRunner(4), good, bad)
    assert (good.listener.tokens, bad.listener.finishes) == (continuation([0], 50), ["error"])
    assert (released, scheduler.cache.pools["blocks"].in_use) == ([1, 0], 0)


def test_a_drafter_that_raises_leaves_nothing_behind():
    scheduler, runner = make(
        FindsNothing(), states=16, is_wrong=lambda position: 1 // (3 - position)
    )
    drain(scheduler, runner, own := sequence([0], 50))
    assert own.listener.finishes == ["error"]
    assert list(own.tokens) == [0, *own.listener.tokens]
    assert not any(pool.in_use for pool in scheduler.cache.pools.values())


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
    scheduler, runner = make(Guesser(0))
    guide = FakeGuide()
    guide.sequence = guided = sequence([0], 100, guide=guide)
    scheduler.add(guided)
    while not guided.finished:
        before = len(guided.tokens)
        step(scheduler, runner)
        assert 2 not in guided.tokens[before:-1]
    assert guided.listener.tokens == continuation([0], 100)
    assert 0 < scheduler.stats.accepted_tokens < scheduler.stats.draft_tokens
