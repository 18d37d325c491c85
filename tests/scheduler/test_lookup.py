import pytest

from scheduler.lookup import PromptLookup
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
    assert list(PromptLookup().find(sequence(tokens, 9), 3).draft) == draft


def remembering(*replies):
    """Each reply is a salt and its tokens."""
    lookup = PromptLookup(remembers_replies=True)
    for salt, tokens in replies:
        lookup.remember(sequence([0], 0, salt=salt, known=tokens))
    return lookup


def test_only_the_same_salts_replies_are_drafted_from():
    lookup = remembering((b"a", [1, 2, 3, 4]), (b"a", [5, 6]))
    assert list(lookup.find(sequence([1, 2], 9, salt=b"a"), 9).draft) == [3, 4]
    assert list(lookup.find(sequence([1, 2], 9, salt=b"b"), 9).draft) == []


def test_old_replies_and_old_salts_are_forgotten():
    asking = sequence([1, 2], 9, salt=b"a")
    first = (b"a", [1, 2, 3])
    assert not remembering(first, (b"a", [9] * 40_000)).find(asking, 9).draft
    assert not remembering(first, *((bytes([n, 0]), [9]) for n in range(70))).find(asking, 9).draft


def test_a_reply_that_comes_again_takes_few_steps():
    scheduler, runner = make(PromptLookup(remembers_replies=True))
    first, second = (sequence([0, 1, 2, 2], 150) for _ in range(2))
    drain(scheduler, runner, first)
    steps = scheduler.stats.steps
    drain(scheduler, runner, second)
    assert second.listener.tokens == first.listener.tokens
    assert scheduler.stats.steps - steps < steps / 4
