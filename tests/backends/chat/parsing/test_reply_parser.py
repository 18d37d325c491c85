import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.chat.formats.families import REASONING_FORMATS, TOOL_FORMATS
from backends.chat.formats.families.hermes import REASONING as THINK
from backends.chat.formats.families.llama3 import FORMAT as LLAMA3
from backends.chat.formats.families.qwen_xml import FORMAT as XML
from backends.chat.parsing.parameters import Parameters
from backends.chat.parsing.parser import ReplyParser
from backends.chat.parsing.shape import ReasoningState, ReplyShape
from backends.contract.output import Delta
from tests.support.templates import call, calls_in, parse

F = {"f": Parameters.of({"properties": {"a": {"type": ["string", "null"]}}})}
FRAGMENTS = ("<", "[", "]", '{"a": "', '\\"', '"', "{", "}", "\n", " ", "word", "é", "null", "1")


@st.composite
def shapes_and_texts(draw):
    thought = draw(st.none() | st.sampled_from(REASONING_FORMATS))
    form = draw(st.none() | st.sampled_from(TOOL_FORMATS))
    shape = ReplyShape(
        draw(st.sampled_from(ReasoningState)) if thought else ReasoningState.NEVER, thought, form, F
    )
    own = [text.replace("$name", "f") for text in shape.texts]
    own += [form.write([call("f", {"a": "null", "b": [1, {"c": "d"}]})] * 2)] * 5 if form else []
    pieces = st.sampled_from([*FRAGMENTS, *own])
    cut_short = st.tuples(pieces, st.integers(0, 90)).map(lambda each: each[0][: each[1]])
    return shape, "".join(draw(st.lists(pieces | cut_short, max_size=10)))


@settings(max_examples=400)
@given(shapes_and_texts(), st.sets(st.integers(0, 200)))
def test_any_split_gives_the_same_message(case, cuts):
    (shape, text), edges = case, [0, *sorted(cuts), None]
    pieces = [text[start:end] for start, end in itertools.pairwise(edges)]
    assert parse(shape, pieces) == parse(shape, [text]) == parse(shape, list(text))


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_calls_come_back_as_we_write_them(form):
    made = [("f", {"a": ' "{<\n', "b": [1.5, {"c": None}]})] * (1 if form.between is None else 2)
    lead = "Let me see." if form.marker else ""
    text = f"<think>\nhmm\n</think>\n\n{lead}\n{form.write([call(*each) for each in made])}"
    message, whole = parse(ReplyShape(ReasoningState.MAY_OPEN, THINK, form, F), list(text))
    assert (message.reasoning, message.text, calls_in(message), whole) == ("hmm", lead, made, True)
    assert len({each.id for each in message.tool_calls}) == len(made)


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        (ReplyShape(), " <think>a</think> <tool_call> "),
        (ReplyShape(ReasoningState.MAY_OPEN, THINK), " Write <think> like this "),
        (ReplyShape(tool_format=LLAMA3, tools=F), '{"name": "Ada", "age": 3}'),
    ],
)
def test_look_alikes_stay_content(shape, text):
    assert parse(shape, list(text)) == (Delta(text=text), False)


def test_a_thought_that_was_switched_off_still_stays_out_of_the_content():
    message, _ = parse(ReplyShape(ReasoningState.NEVER, THINK), ["<think>a</think>b"])
    assert (message.reasoning, message.text) == ("a", "b")


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "  two\n lines\n", "  two\n lines\n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": "boolean"}, "True", True),
        ({"$ref": "#/$defs/Count"}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "array"}, '["\\n</parameter>\\n"]', ["\n</parameter>\n"]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "{not JSON", "{not JSON"),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(schema, written, expected):
    kinds = Parameters.of({"properties": {"a": schema}, "$defs": {"Count": {"type": "integer"}}})
    text = XML.write([call("f", {"a": written})])
    [(_, made)] = calls_in(parse(ReplyShape(tool_format=XML, tools={"f": kinds}), list(text))[0])
    assert repr(made) == repr({"a": expected})


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_the_parser_never_keeps_more_than_a_marker_to_read_again(form):
    arguments = {"a": " " * 500, "b": [[1] * 200]}
    text = " " * 500 + "<think>" + "\n" * 500 + "</think>" + form.write([call("f", arguments)])
    parser = ReplyParser(ReplyShape(ReasoningState.MAY_OPEN, THINK, form, F))
    for character in text:
        parser.push(character, Delta())
        assert len(parser.undecided) < 100
    parser.push("", Delta(), last=True)
    assert parser.made_whole_calls
