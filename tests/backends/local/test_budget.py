import numpy as np
import pytest

from backends.chat.parsing.parser import ReplyParser
from backends.contract.output import Delta
from backends.contract.request import Chat
from backends.local.budget import ThinkingBudget
from backends.text.detokenizer import Detokenizer
from tests.support.templates import model_of, says


@pytest.mark.parametrize(
    ("before", "wanted", "thought"),
    [("So", "qqqq", "So"), ("So<|end|>", "qqqq", "So"), ("So", "🌊", "So🌊")],
    ids=["plain", "within the closing tag", "within a character"],
)
def test_a_closing_tag_of_several_tokens_is_forced_whole(before, wanted, thought):
    model = model_of("gpt-oss")
    tokenizer, shape = model.tokenizer, model.template.render(Chat([says("user", "a")])).shape
    form, parser, delta = shape.reasoning_format, ReplyParser(shape), Delta()
    start, rest = (
        tokenizer.encode(t, add_special_tokens=False) for t in (form.open + before, wanted)
    )
    most = len(start) + (not wanted.isascii())
    budget = ThinkingBudget(most, form.close, tokenizer, tokenizer.size)
    decoder, wishes = Detokenizer(tokenizer, hidden=set(), starts_text=False), iter(start + rest)
    used = 0
    while parser.is_reasoning or used < most:
        if (bits := budget.allowed()) is None:
            token = next(wishes)
        else:
            [token] = np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little"))
        parser.push(decoder.push(int(token)), delta)
        used += 1
        budget.advance(parser, used, is_in_character=decoder.is_in_character)
    assert (delta.reasoning, budget.allowed()) == (thought, None)
