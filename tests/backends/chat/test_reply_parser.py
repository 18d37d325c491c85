import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.chat.formats.hermes import FORMAT as HERMES
from backends.chat.formats.llama3 import FORMAT as LLAMA3
from backends.chat.formats.mistral import FORMAT as MISTRAL
from backends.chat.parser import ReplyParser, ReplyShape, Thinking
from backends.contract.output import Delta, join_deltas

FORMATS = [HERMES, MISTRAL, LLAMA3]
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<", "[", "]"),
    *(
        '{"name": "f", "arguments": ',
        '{"name": "f", "parameters": ',
        '{"a": "',
        '\\"',
        '"',
        "{",
        "}",
    ),
    *("\n", " ", "word", "é"),
]


def parse(shape, pieces):
    parser, deltas = ReplyParser(shape), []
    for index, piece in enumerate([*pieces, ""]):
        deltas.append(Delta())
        parser.push(piece, deltas[-1], last=index == len(pieces))
    return join_deltas(deltas), parser.made_whole_calls


@settings(max_examples=1500)
@given(
    st.sampled_from(Thinking),
    st.sampled_from([None, *FORMATS]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.sets(st.integers(0, 120)),
)
def test_any_split_gives_the_same_message(thinking, tool_format, text, cuts):
    shape, edges = ReplyShape(thinking, tool_format, ("f",)), [0, *sorted(cuts), None]
    pieces = [text[start:end] for start, end in itertools.pairwise(edges)]
    assert parse(shape, pieces) == parse(shape, [text]) == parse(shape, list(text))


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
@given(arguments=st.dictionaries(st.text(max_size=3), st.sampled_from(FRAGMENTS), max_size=3))
def test_calls_come_back_as_they_were_written(form, arguments):
    written, count = json.dumps(arguments), 2 if form.between else 1
    calls = (form.between or "").join([form.header("f") + written + "}"] * count)
    lead = "Let me see." if form.marker else ""
    text = f"<think>\nhmm\n</think>\n\n{lead}\n{form.marker}{form.before}{calls}{form.after}"
    message, whole = parse(ReplyShape(Thinking.MAY_OPEN, form, ("f",)), list(text))
    assert (message.reasoning, message.text, whole) == ("hmm", lead, True)
    assert [(call.name, call.arguments) for call in message.tool_calls] == [("f", written)] * count
    assert len({call.id for call in message.tool_calls}) == count


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        (ReplyShape(), " <think>a</think> <tool_call> "),
        (ReplyShape(Thinking.MAY_OPEN), " Write <think> like this "),
        (ReplyShape(tool_format=LLAMA3, tool_names=("f",)), '{"name": "Ada", "age": 3}'),
    ],
)
def test_look_alikes_stay_content(shape, text):
    assert parse(shape, list(text)) == (Delta(text=text), False)
