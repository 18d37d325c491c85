import pytest

from scheduler.lookup import EarlierReplies, PromptLookup
from scheduler.speculation import Speculation
from tests.scheduler.fakes import drain, make, sequence


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 9, 3, 4, 6, 7, 1, 2, 3, 4], [5, 9, 3]),
        ([7, 7, 7], [7]),
        ([1], []),
        # The ending's bytes also occur across token boundaries.
        ([256, 512, 0, 5, 1, 2], []),
    ],
)
def test_the_longest_match_decides(tokens, draft):
    assert list(PromptLookup().propose(sequence(tokens, 9), 3)) == draft


def remembering(*replies):
    """Each reply is a salt and its tokens."""
    earlier = EarlierReplies()
    for salt, tokens in replies:
        earlier.add(sequence([0], 0, salt=salt, known=tokens))
    return PromptLookup(earlier)


def test_only_the_same_salts_replies_are_drafted_from():
    lookup = remembering((b"a", [1, 2, 3, 4]), (b"a", [5, 6]))
    assert list(lookup.propose(sequence([1, 2], 9, salt=b"a"), 9)) == [3, 4]
    assert list(lookup.propose(sequence([1, 2], 9, salt=b"b"), 9)) == []


def test_old_replies_and_old_salts_are_forgotten():
    asking = sequence([1, 2], 9, salt=b"a")
    first = (b"a", [1, 2, 3])
    assert not remembering(first, (b"a", [9] * 40_000)).propose(asking, 9)
    assert not remembering(first, *((bytes([n, 0]), [9]) for n in range(70))).propose(asking, 9)


def test_a_reply_that_comes_again_takes_few_steps():
    replies = EarlierReplies()
    scheduler, runner = make(Speculation(PromptLookup(replies), 12, replies))
    first, second = (sequence([0, 1, 2, 2], 150) for _ in range(2))
    drain(scheduler, runner, first)
    steps = scheduler.stats.steps
    drain(scheduler, runner, second)
    assert second.listener.tokens == first.listener.tokens
    assert scheduler.stats.steps - steps < steps / 4
