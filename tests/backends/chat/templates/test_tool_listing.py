"""All of a tool's schema reaches the prompt, and so does all of a call that comes back."""

import json

import pydantic
import pytest

from backends.contract.request import Chat, Tools
from tests.support.templates import TEMPLATES, call, closed, model_of, says, tool

ASK = [says("user", "Book it.")]
TEXT = {"type": "string"}


class Guest(pydantic.BaseModel):
    surname: str = pydantic.Field(description="As in the passport", pattern="^Zq")
    brings: "list[Guest]" = []


class Booking(pydantic.BaseModel):
    guest: Guest
    nights: int | None = pydantic.Field(None, le=4711)
    cabin: str | list[int]
    description: str = pydantic.Field(description="Any wishes")


def prompt_with(name, parameters):
    return model_of(name).prompt(Chat(ASK, tools=Tools([tool("book", parameters)])))


@pytest.mark.parametrize("name", TEMPLATES)
def test_all_of_a_schema_is_shown(name):
    schema = Booking.model_json_schema()
    schema["properties"]["deck"] = {"type": "integer", "enum": [1, 2, 8086], "default": 1}
    schema["properties"]["extras"] = {"additionalProperties": {"properties": {"towels": TEXT}}}
    prompt = prompt_with(name, schema)
    wanted = [
        "surname",
        "As in the passport",
        "^Zq",
        "brings",
        "4711",
        "Any wishes",
        "8086",
        "towels",
    ]
    assert [each for each in wanted if each not in prompt] == []


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("gemma-4", 'guest:{nullable:true,properties:{surname:{type:<|"|>STRING'),
        ("gpt-oss", "guest: {\nsurname:"),
    ],
)
def test_what_a_notation_can_say_needs_no_note(name, listed):
    optional = {"anyOf": [{"$ref": "#/$defs/Guest"}, {"type": "null"}]}
    prompt = prompt_with(name, closed(guest=optional) | {"$defs": {"Guest": closed(surname=TEXT)}})
    assert listed in prompt
    assert "JSON Schema" not in prompt


def test_references_cannot_blow_a_prompt_up():
    definitions = {
        str(level): closed(a={"$ref": f"#/$defs/{level + 1}"}, b={"$ref": f"#/$defs/{level + 1}"})
        for level in range(40)
    }
    schema = closed(top={"$ref": "#/$defs/0"}) | {"$defs": definitions | {"40": TEXT}}
    assert len(prompt_with("gemma-4", schema)) < 30 * len(json.dumps(schema))


def history(arguments, text=""):
    made = call("book", arguments)
    result = says("tool", "The result.", tool_call_id=made["id"])
    return Chat([*ASK, says("assistant", text, tool_calls=[made]), result])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_was_cut_off_can_come_back(name):
    prompt = model_of(name).prompt
    whole = json.dumps({"a": [1, {"b": "é"}], "body": "one two"})
    for length in range(len(whole)):
        assert "The result." in prompt(history(whole[:length]))
    assert prompt(history(whole[:-4])) == prompt(history(whole.replace("two", "t")))


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("arguments", ["ls Probe", '["Probe"]', '{"a": 1} Probe'])
def test_arguments_that_are_no_object_are_shown_too(name, arguments):
    assert "Probe" in model_of(name).prompt(history(arguments))


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_beside_a_call_comes_before_its_result_and_leaves_the_turn_open(name):
    plain, worded = (model_of(name).prompt(history("{}", text)) for text in ("", "Let me look."))
    before, _, after = worded.partition("The result.")
    assert before.count("Let me look.") == 1
    assert after == plain.partition("The result.")[2]
