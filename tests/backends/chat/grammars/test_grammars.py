import datetime
import enum
import ipaddress
import json
import pathlib
import uuid
from contextlib import closing
from typing import Literal

import pydantic
import pytest

from backends.chat.grammars.compiler import GrammarCompiler
from backends.chat.parsing.shape import ReplyShape
from backends.contract.errors import RequestError
from backends.contract.request import Chat, Constraint, Tools
from backends.runtime.options import LocalOptions
from tests.support.templates import Model, call, calls_in, closed, model_of, says, tool

ASK = [says("user", "High tide in Brest?")]
TEXT, SEVEN = {"type": "string"}, {"const": 7}
# One for JSON, and one for each other notation.
NOTATIONS = ["Qwen2.5", "Coder", "gemma-4", "LFM2"]


class Checker:
    def __init__(self, name, parameters, **more):
        chat = Chat(ASK, thinking=False, tools=Tools([tool("f", parameters, **more)], "required"))
        self.replies = model_of(name).replies(chat)

    def __call__(self, **arguments):
        text = self.replies.shape.tool_format.write([call("f", arguments)])
        if admitted := self.replies.admits(text):
            assert calls_in(self.replies.parse([text])) == [("f", arguments)]
        return admitted


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    ("hard", "value", "keyword"),
    [
        ({"type": "array", "items": SEVEN, "uniqueItems": True}, [7, 7], "uniqueItems"),
        ({"type": "string", "pattern": "^(?!a)"}, "a", "pattern"),
        ({"type": "string", "not": {"const": "a"}}, "a", "not"),
        ({"type": "string", "format": "path"}, "a", "format"),
        ({"$ref": "#/nowhere"}, "a", "$ref"),
        ({"oneOf": [TEXT, TEXT | {"minLength": 1}]}, "a", "oneOf"),
    ],
)
def test_one_hard_keyword_is_relaxed_alone_and_reported(name, hard, value, keyword):
    admits = Checker(name, closed(hard=hard, level=SEVEN))
    assert admits.replies.relaxed == [f"tools.f.{keyword}"]
    assert admits(hard=value, level=7)
    assert not admits(hard=value, level=8)
    assert not admits(hard=value)


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_strict_tool_is_refused_instead(name):
    with pytest.raises(RequestError, match=r"strict tool f .*uniqueItems"):
        Checker(name, closed(a={"type": "array", "uniqueItems": True}), strict=True)


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("keyword", ["allOf", "anyOf"])
def test_properties_may_come_from_a_combination(name, keyword):
    added = {"properties": {"level": SEVEN}, "required": ["level"]}
    admits = Checker(name, {"properties": {"kind": TEXT}, keyword: [added]})
    assert admits(kind="a", level=7)
    assert not admits(kind="a", level=8)
    assert not Checker(name, {"properties": {"kind": TEXT}})(kind="a", level=7)


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_schema_that_contradicts_itself_keeps_its_outline(name):
    admits = Checker(name, closed(a={"type": "integer", "minimum": 2, "maximum": 1}))
    assert admits.replies.relaxed == ["tools.f.parameters"]
    assert admits(a=5)
    assert not admits()


class Phase(enum.StrEnum):
    EBB = "ebb"


class Boat(pydantic.BaseModel):
    kind: Literal["boat"]
    tows: "Boat | None" = None


class Raft(pydantic.BaseModel):
    kind: Literal["raft"]


class Ordinary(pydantic.BaseModel):
    a: dict[str, int]
    b: dict[Phase, float]
    c: Boat | Raft = pydantic.Field(discriminator="kind")
    d: int | str | None
    e: pathlib.Path
    f: tuple[int, str]
    g: datetime.date
    h: uuid.UUID
    i: ipaddress.IPv4Network
    j: dict[uuid.UUID, bytes]


ORDINARY = {
    "a": {"x": 1},
    "b": {"ebb": 1.5},
    "c": {"kind": "boat", "tows": {"kind": "boat"}},
    "d": None,
    "e": "/a",
    "f": [1, "a"],
    "g": "2024-02-03",
    "h": str(uuid.UUID(int=1)),
    "i": "10.0.0.0/8",
    "j": {},
}
# As zod writes a record, an e-mail address, an optional value, a tuple and a union.
ZOD = {"$schema": "http://json-schema.org/draft-07/schema#"} | closed(
    a={"type": "object", "propertyNames": TEXT, "additionalProperties": {"type": "number"}},
    b={"type": "string", "format": "email", "pattern": r"^(?!\.)\S+@\S+$"},
    c={"anyOf": [{"not": {}}, TEXT]},
    d={"type": "array", "items": [SEVEN, TEXT], "minItems": 2, "maxItems": 2},
    e={"oneOf": [closed(kind={"type": "string", "const": each}) for each in "xy"]},
)
ZODS = {"a": {"x": 1}, "b": "a@b.org", "c": "a", "d": [7, "a"], "e": {"kind": "y"}}


@pytest.mark.parametrize(
    ("schema", "good", "wrong"),
    [
        (Ordinary.model_json_schema(), ORDINARY, [{"b": {"flood": 1}}, {"g": "soon"}, {"f": [1]}]),
        (ZOD, ZODS, [{"a": {"x": "a"}}, {"d": [8, "a"]}, {"e": {"kind": "z"}}]),
    ],
    ids=["pydantic", "zod"],
)
@pytest.mark.parametrize("name", [None, *NOTATIONS])
def test_ordinary_types_compile_even_when_strict(name, schema, good, wrong):
    answers = model_of("Qwen2.5").replies(Chat(ASK), Constraint("json", schema))
    admits = (
        Checker(name, schema, strict=True) if name else lambda **a: answers.admits(json.dumps(a))
    )
    assert admits(**good)
    for change in wrong:
        assert not admits(**good | change), change


def test_a_marker_inside_a_thought_starts_no_call():
    replies = model_of("Qwen3-0.6B").replies(Chat(ASK, tools=Tools([tool("f", {})])))
    assert replies.admits("<think>no <tool_call> needed</think>\n\nAt four.")


def test_a_schema_applies_after_the_thinking_and_allows_no_stalling():
    admits = model_of("Qwen3-0.6B").replies(Chat(ASK), Constraint("json", closed(a=TEXT))).admits
    assert admits('<think>any { text</think>\n\n{"a": "a"}')
    assert admits('{"a": "a"}')
    assert not admits("<think>a</think>\n\nno")
    assert not admits('{"a":          "a"}')


def test_grammar_limits():
    tokenizer = Model("").tokenizer
    limits = {"max_bytes": 200_000, "max_seconds": 0}
    with closing(GrammarCompiler(tokenizer, tokenizer.size, [0], **limits)) as compiler:
        with pytest.raises(RequestError, match=r"over the limit of 200000 \(grammar_bytes\)"):
            compiler.compile(Constraint("regex", "a" * 200_000), None, ReplyShape())
        with pytest.raises(RequestError, match="did not compile within"):
            compiler.compile(
                Constraint("choice", list(map(str, range(20_000)))), None, ReplyShape()
            )


@pytest.mark.parametrize("name", ["Qwen2.5", "Coder"])
def test_descriptions_do_not_count_against_the_limit(name):
    field = TEXT | {"description": "What it says. " * 14}
    parameters = closed(description=field, **{f"field{number}": field for number in range(7)})
    tools = Tools([tool(f"tool{number}", parameters) for number in range(128)])
    assert len(json.dumps(tools.definitions)) > 128 * 2200
    model, defaults = model_of(name), LocalOptions("any")
    shape = model.template.render(Chat(ASK, tools=tools)).shape
    limits = {"max_bytes": defaults.grammar_bytes, "max_seconds": defaults.grammar_seconds}
    with closing(GrammarCompiler(model.tokenizer, model.tokenizer.size, [0], **limits)) as compiler:
        grammar = compiler.compile(None, tools, shape)
    assert (grammar.relaxed, len(grammar.tools["tool127"].named)) == ([], 8)
