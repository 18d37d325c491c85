"""A mask that is made ahead, for a drafted token, is the one that token by token would give."""

import random
from array import array

import numpy as np
import pytest

from backends.chat.grammars import worker
from backends.chat.grammars.endings import may_change_mask
from backends.chat.grammars.worker import Advance
from backends.chat.parsing.parser import ReplyParser
from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import Chat, Constraint, Tools
from scheduler.guide import DraftWanted
from tests.support.templates import closed, model_of, says, tool

ASK = [says("user", "Go on.")]
TOOLS = [
    tool("ring", closed(times={"type": "integer"}, bell={"enum": ["low", "lower"]})),
    tool("short", closed(input={"type": "string"})),
]
INPUTS = {"short": ("regex", r'(a|"|\\|\n|é){1,4}')}


@pytest.fixture(autouse=True)
def _no_mask_is_slow(monkeypatch):
    monkeypatch.setattr(worker, "_SLOW_MASK_SECONDS", 60)


def ask(replies, sequence, tokens, guess=(), most=0):
    """Return the masks and the draft of one exchange."""
    wanted = DraftWanted(array("i", guess), most, seconds=60)
    answer = replies.ask(Advance(sequence, list(tokens), [], wanted))
    size = len(replies.first_mask)
    count = len(answer) // (size + 4)
    masks = [answer[start : start + size] for start in range(0, (count + 1) * size, size)]
    return masks, np.frombuffer(answer[(count + 1) * size :], np.int32).tolist()


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "gpt-oss", "LFM2", "Coder", "gemma-4"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_masks_made_ahead_are_those_of_one_token_at_a_time(name, choice):
    model = model_of(name)
    replies = model.replies(Chat(ASK, tools=Tools(TOOLS, choice, input_grammars=INPUTS)))
    assert count_masks_made_ahead(model, replies) > 10


@pytest.mark.parametrize(
    "rule",
    [
        "word[lazy]: /[a-c]*;/",
        'word[stop=";"]: /[a-c]*/',
        'word[suffix=";"]: /[a-c]*/',
        "word[max_tokens=3]: /[a-c]+/",
    ],
)
def test_so_are_those_of_a_clients_own_grammar(rule):
    model = model_of("Coder")
    grammar = Constraint("grammar", f'start: ("The tide: " word " turns. ")~3\n{rule}')
    assert count_masks_made_ahead(model, model.replies(Chat(ASK), grammar)) > 10


def count_masks_made_ahead(model, replies):
    """Go through random replies with drafts that are mostly right, and compare each mask."""
    draw = random.Random(0)
    checked_ahead = 0
    for number in range(6):
        try:
            ids, expected = replies.sampled_with_masks(draw, most=120)
        except RequestError:
            continue
        parser = ReplyParser(replies.shape)
        foreseeable = []
        for token in ids:
            parser.push(model.tokenizer.spell([token]).decode(errors="replace"), Delta())
            foreseeable.append(not may_change_mask(parser))

        told = 0
        taken = 1
        while taken <= len(ids):
            guess = [token if draw.random() < 0.9 else 7 for token in ids[taken : taken + 8]]
            masks, draft = ask(replies, -1 - number, ids[told:taken], guess, most=8)
            told = taken
            assert masks[0] == expected[taken]
            for token, mask in zip(draft, masks[1:], strict=True):
                if ids[taken : taken + 1] != [token] or not foreseeable[taken]:
                    break
                taken += 1
                assert mask == expected[taken]
                checked_ahead += 1
            taken += 1
    return checked_ahead


def test_forced_tokens_are_drafted_with_no_guess():
    model = model_of("Coder")
    replies = model.replies(Chat(ASK), Constraint("regex", "[ab]: high tide [0-9]"))
    first = model.tokenizer.encode("a", add_special_tokens=False)
    _, draft = ask(replies, 1, first, most=20)
    assert model.tokenizer.spell(draft).startswith(b": high tide")


def test_a_guess_ends_where_the_grammar_forbids_it():
    model = model_of("Coder")
    replies = model.replies(Chat(ASK), Constraint("regex", "[0-9]+"))
    first, *guess = model.tokenizer.encode("123x4", add_special_tokens=False)
    _, draft = ask(replies, 1, [first], guess, most=20)
    assert model.tokenizer.spell(draft) == b"23"


def test_a_grammar_with_a_slow_mask_drafts_nothing(monkeypatch):
    monkeypatch.setattr(worker, "_SLOW_MASK_SECONDS", -1)
    model = model_of("Coder")
    replies = model.replies(Chat(ASK), Constraint("regex", "[ab]: high tide [0-9]"))
    _, draft = ask(replies, 1, model.tokenizer.encode("a", add_special_tokens=False), most=20)
    assert draft == []
