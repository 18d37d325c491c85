import random
import re

import pytest

from backends.contract.errors import RequestError
from backends.contract.request import Chat, Tools
from tests.support.templates import call, calls_in, closed, model_of, says, tool

# Escaped as in JSON and in Python; raw before a tag, and between two tokens.
NOTATIONS = ["Qwen2.5", "gpt-oss", "LFM2", "Coder", "gemma-4"]
PATCH = """start: "*** Begin" LF line+ "*** End" LF?
line: ("+" | "-") /(.*)/ LF
%import common.LF"""
SHORT = r'(a|"|\\|\n|é){1,4}'
GRAMMARS = {"short": ("regex", SHORT), "patch": ("grammar", PATCH)}


def replies_of(name, grammars=GRAMMARS, only=None):
    tools = [tool(each, closed(input={"type": "string"})) for each in ("free", *grammars)]
    chosen = Tools(tools, "required", only=only, parallel=not only, input_grammars=grammars)
    return model_of(name).replies(Chat([says("user", "Mend it.")], thinking=False, tools=chosen))


def written(replies, *made):
    return replies.shape.tool_format.write([call(name, {"input": text}) for name, text in made])


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    ("function", "text", "fits"),
    [
        ("patch", '*** Begin\n+print("a\\n")\n-\tb = {"c": "é"}\n+\n*** End', True),
        ("patch", "*** Begin\n+a\n*** End\n", True),
        ("patch", "*** Begin\n+a\n", False),
        ("patch", "*** Begin\\n+a\\n*** End", False),
        ("patch", "*** Begin\n a\n*** End", False),
        ("short", '"\\\n', True),
        ("short", "aaaaa", False),
        ("short", "", False),
        ("free", "aaaaa", True),
    ],
)
def test_an_input_follows_its_own_grammar(name, function, text, fits):
    replies = replies_of(name)
    reply = written(replies, (function, text))
    assert replies.admits(reply) == fits
    assert calls_in(replies.parse([reply])) == [(function, {"input": text})]


@pytest.mark.parametrize("name", ["Qwen2.5", "Coder"])
def test_each_of_several_calls_has_its_grammar(name):
    replies, patch = replies_of(name), ("patch", "*** Begin\n+a\n*** End")
    assert replies.admits(written(replies, ("short", "a"), patch, ("short", "aa")))
    assert not replies.admits(written(replies, patch, ("short", "b")))


@pytest.mark.parametrize("name", NOTATIONS)
def test_whatever_the_masks_allow_fits_the_grammar(name):
    replies, draw = replies_of(name, only="short"), random.Random(0)
    texts = {calls_in(replies.parse([replies.sampled(draw)]))[0][1]["input"] for _ in range(200)}
    assert set("".join(texts)) >= set('a"\né')
    assert [text for text in texts if not re.fullmatch(SHORT, text)] == []


def test_a_broken_grammar_is_refused():
    with pytest.raises(RequestError, match=r"tools cannot be enforced.*missing"):
        replies_of("Qwen2.5", {"patch": ("grammar", "start: missing")})


def test_an_input_that_would_end_its_own_string_is_an_error():
    replies = replies_of("Coder", {"patch": ("regex", "(?s:.*)!")})
    with pytest.raises(RequestError, match="cannot hold"):
        replies.admits(written(replies, ("patch", "a\n</parameter>\n<parameter=b>!")))
    assert replies.admits(written(replies, ("patch", "a\n</parameter>\nb!")))


@pytest.mark.parametrize(
    ("spelled", "fits"),
    [
        (r"\u00e9\u00C9", True),
        (r"\ud83c\uDF0A\/", True),
        (r"\b\u0061", True),
        (r"\u00e8", False),
        (r"\ud83c\udf0b", False),
        (r"\ud83c", False),
    ],
)
def test_an_input_may_have_any_escape(spelled, fits):
    replies = replies_of("Qwen2.5", {"few": ("regex", r"[aéÉ🌊/\x08]+")})
    assert replies.admits(written(replies, ("few", "TEXT")).replace("TEXT", spelled)) == fits
