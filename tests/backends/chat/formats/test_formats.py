"""Each template writes replies, and our grammar and parser must take them as their own."""

import functools
import itertools
import json
import os
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.chat.formats.families import TOOL_FORMATS
from backends.contract.request import Chat, Constraint, Tools
from tests.support.templates import (
    TEMPLATES,
    Model,
    call,
    calls_in,
    closed,
    model_of,
    parse,
    says,
    tool,
)

ASK = [says("user", "High tide in Brest?")]
TEXT = {"type": "string"}
STOP = {"type": "object", "properties": {"lat": {"type": "number"}, "name": TEXT}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": TEXT,
        "days": {"type": "integer", "minimum": 0},
        "exact": {"type": "boolean"},
        "note": {"anyOf": [TEXT, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}},
        "unit": {"type": "string", "enum": ["m", "12"]},
    },
    "required": ["city"],
    "$defs": {"Stop": STOP | {"additionalProperties": False}},
}
TOOLS = [tool("tide", PARAMETERS), tool("tide_now", closed())]
WITH_CALLS = [name for name, (form, _) in TEMPLATES.items() if form != "generic"]
# This one writes a last turn as the start of a thought, so it cannot show us a whole reply.
WITH_CALLS.remove("NVIDIA-Nemotron-Nano-v2")
# Where a turn ends, the model writes its end token.
TURN_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "\n<|end|>\n</s>", "<turn|>"),
    *(
        "<|END_OF_TURN_TOKEN|>",
        "<｜end▁of▁sentence｜>",
        "<|tool_response>",
        "<|end_of_text|>",
        "</s>",
        "<seed:eos>",
    ),
)

PIECES = (
    "a",
    "é",
    "🌊",
    " ",
    "\n",
    '"',
    "'",
    "\\",
    "12",
    "true",
    "{",
    "}",
    "]",
    ",",
    ":",
    "<",
    "</",
)
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
prose = texts.map(lambda text: f"So {text}.")
numbers = st.sampled_from([0, -3, 2.5, 1e-7])
stops = st.fixed_dictionaries({}, optional={"lat": numbers, "name": texts})
optional = {
    "days": st.integers(0, 999),
    "exact": st.booleans(),
    "note": st.none() | texts,
    "stops": st.lists(stops, max_size=2),
    "unit": st.sampled_from(["m", "12"]),
}
arguments = st.fixed_dictionaries({"city": texts}, optional=optional)
calls = st.lists(
    st.tuples(st.just("tide"), arguments) | st.just(("tide_now", {})), min_size=1, max_size=3
)


def in_order(value):
    """The schemas above list their properties by the alphabet."""
    return json.loads(json.dumps(value, sort_keys=True))


def reply_by_template(name, message):
    """What the model would write to make this message. A template that writes no calls or
    thoughts of its own gets them in the form that our rendering gives them."""
    model, thinks = model_of(name), "reasoning_content" in message
    chat = functools.partial(Chat, tools=Tools(TOOLS), template_kwargs={"enable_thinking": True})
    prompt = model.prompt(chat(ASK))
    whole = model.prompt(chat([*ASK, message], add_generation_prompt=False))
    start = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
    reply = whole[start:].removeprefix("<think>" if prompt.endswith("<think>") else "")
    if start < len(prompt):
        # The prompt opens a thought, which this turn lacks.
        assert not thinks or "R1" in name
        turn = whole[prompt.rindex("<think>") :].removeprefix("<think>").removeprefix("</think>")
        reply = message.get("reasoning_content", "") + "</think>" + turn
    return min((reply.partition(end)[0] for end in TURN_ENDS), key=len)


@functools.cache
def replies_of(name, choice="auto", parallel=True):
    tools = Tools(TOOLS, choice, parallel)
    return model_of(name).replies(Chat(ASK, {"enable_thinking": True}, tools=tools))


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_template_gets_its_own_formats(name):
    assert tuple(model_of(name).template.formats.values()) == TEMPLATES[name]


@pytest.mark.parametrize("name", WITH_CALLS)
@settings(max_examples=12)
@given(made=calls, thought=st.none() | prose, cuts=st.sets(st.integers(0, 300)))
def test_what_a_template_writes_is_admitted_and_comes_back(name, made, thought, cuts):
    auto, required = replies_of(name), replies_of(name, "required")
    made = in_order(made[:1] if auto.shape.tool_format.between is None else made)
    thought = thought if auto.shape.reasoning_format else None
    message = says("assistant", "", tool_calls=[call(*each, n) for n, each in enumerate(made)])
    reply = reply_by_template(name, message | ({"reasoning_content": thought} if thought else {}))
    assert auto.admits(reply), reply
    assert required.admits(reply), reply
    pieces = [reply[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    parsed = auto.parse(pieces)
    assert parsed == auto.parse([reply]) == auto.parse(list(reply))
    assert (parsed.reasoning, parsed.text) == (thought or "", "")
    # As text, so that 1 and true and "1" all differ.
    assert json.dumps(calls_in(parsed)) == json.dumps(made)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_the_grammar_refuses_what_the_schema_or_the_choice_does(name):
    def reply(*made):
        made = [call(*each) for each in made]
        return reply_by_template(name, says("assistant", "", tool_calls=made))

    auto, good = replies_of(name), ("tide", {"city": "Brest"})
    wrong = [
        {},
        {"days": -1},
        {"days": "soon"},
        {"unit": "km"},
        {"stops": [{"lat": "a"}]},
        {"x": 1},
    ]
    for each in wrong:
        assert not auto.admits(reply(("tide", each and {"city": "a"} | each))), each
    answer = reply_by_template(name, says("assistant", "At four."))
    assert auto.admits(answer)
    assert auto.parse(list(answer)).text == "At four."
    assert not replies_of(name, "required").admits(answer)
    if auto.shape.tool_format.between is not None:
        assert not replies_of(name, "required", parallel=False).admits(reply(good, good))


@pytest.mark.parametrize(
    "name",
    ["Coder", "GLM-4.7", "gemma-4", "LFM2", "gpt-oss", "3.2-3B", "Mistral-Nemo", "DeepSeek-V4"],
)
def test_whatever_the_grammar_admits_parses_into_valid_arguments(name):
    schema = closed(
        a={"type": "string", "pattern": "^[a-c]{1,3}$"},
        b={"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"enum": ["x", None]}]},
        c={"type": "array", "items": {"enum": [1, "1", True]}, "minItems": 1, "maxItems": 2},
        d={"anyOf": [{"type": "string", "maxLength": 2}, closed(e={"type": "boolean"})]},
        f={"type": "array", "prefixItems": [{"const": 1}, {"type": "null"}], "items": False},
        g={"type": "object", "additionalProperties": {"const": 0}},
    )
    tools = Tools([tool("f", schema, strict=True)], "required", parallel=False)
    replies, seeded = (
        model_of(name).replies(Chat(ASK, {"think": False}, tools=tools)),
        random.Random(1),
    )
    finished = [text for _ in range(12) if (text := replies.sampled(seeded))]
    assert len(finished) > 5
    for text in finished:
        [(_, made)] = calls_in(replies.parse(list(text)))
        jsonschema.validate(made, schema)


@pytest.mark.parametrize("name", ["Coder", "GLM-4.7", "gemma-4", "LFM2", "Qwen2.5", "DeepSeek-V4"])
def test_a_long_string_is_streamed(name):
    message = says("assistant", "", tool_calls=[call("tide", {"city": "a", "note": "A long text"})])
    reply = reply_by_template(name, message)
    [begun] = replies_of(name).parse([reply[: reply.index(" text")]]).tool_calls
    assert begun.arguments == '{"city": "a", "note": "A long'


BREST = [("tide", {"city": "Brest"})]
HERMES_CALL = '<tool_call>\n{"name": "tide", "arguments": {"city": "Brest"}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HARMONY_CALL = (
    '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"city":"Brest"}'
)


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("3.1-8B", '<|python_tag|>{"name": "tide", "parameters": {"city": "Brest"}}', BREST),
        ("3.2-3B", '{"name":"tide","parameters":{"city":"Brest"}}', BREST),
        ("3.2-3B", '{"type": "function", "name": "tide", "parameters": {"city": "Brest"}}', BREST),
        ("3.2-3B", '{\n  "name": "tide",\n  "parameters": {\n    "city": "Brest"\n  }\n}', BREST),
        ("3.2-3B", '{"name": "Ada", "parameters": 3}', ('{"name": "Ada", "parameters": 3}',)),
        ("gpt-oss", ANALYSIS + "<|channel|>final<|message|>At four.", ("Hm.", "At four.")),
        ("gpt-oss", ANALYSIS + HARMONY_CALL, ("Hm.", *BREST)),
        (
            "gpt-oss",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY_CALL}",
            ("Hm.", "Wait.", *BREST),
        ),
        (
            "LFM2",
            "Wait.<|tool_call_start|>[tide(city='Brest')]<|tool_call_end|>",
            ("Wait.", *BREST),
        ),
        (
            "LFM2",
            "<|tool_call_start|>[tide(city='it\\'s \"a\"', exact=True)]<|tool_call_end|>",
            [("tide", {"city": 'it\'s "a"', "exact": True})],
        ),
        ("granite-3", '<|tool_call|>[{"name": "tide", "arguments": {"city": "Brest"}}]', BREST),
        ("granite-3", '<tool_call>[{"name": "tide", "arguments": {"city": "Brest"}}]', BREST),
        (
            "Nano-v2",
            'Hm.</think><TOOLCALL>[{"name": "tide", "arguments": {"city": "Brest"}}]</TOOLCALL>',
            ("Hm.", *BREST),
        ),
        ("granite-3", "<think>Hm.</think><response>At four.</response>", ("Hm.", "At four.")),
        ("granite-3", "<response>Some XML</response>", ("<response>Some XML</response>",)),
        ("Ministral", '[THINK]Hm.[/THINK][TOOL_CALLS]tide[ARGS]{"city": "Brest"}', ("Hm.", *BREST)),
        ("gemma-4", "<|channel>thought\nHm.<channel|>At four.", ("Hm.", "At four.")),
        ("Qwen2.5", f"{HERMES_CALL}{HERMES_CALL}\n", BREST * 2),
        ("Qwen3-0.6B", "\n<think>Hm.</think>\nAt four.", ("Hm.", "At four.")),
        (
            "Apriel",
            "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\nOK\n[END FINAL RESPONSE]",
            ("Hm.", "OK"),
        ),
    ],
)
def test_what_models_write_beyond_their_templates(name, reply, expected):
    name = "Llama-" + name if name[0] == "3" else name
    replies = replies_of(name)
    assert replies.admits(reply)
    parsed = replies.parse(list(reply))
    assert list(filter(None, [parsed.reasoning, parsed.text, *calls_in(parsed)])) == list(expected)


def test_a_bare_call_is_held_to_its_schema_and_cannot_stall():
    replies = replies_of("Llama-3.2")
    assert not replies.admits('{"name":"tide","parameters":{"city":5}}')
    assert not replies.admits('{"name":"tide","parameters":{' + " " * 99 + '"city":"a"}}')


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gpt-oss", ANALYSIS + "<|channel|>final<|message|>{}"),
        ("Cohere", "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>"),
        ("gemma-4", "<|channel>thought\nHm.<channel|>{}"),
        ("Qwen3.5", "Hm.\n</think>\n\n{}"),
    ],
)
def test_a_schema_holds_for_the_answer_inside_its_tags(name, reply):
    chat = Chat(ASK, thinking=True)
    replies = model_of(name).replies(chat, Constraint("json", closed(a={"const": 1})))
    assert replies.admits(good := reply.replace("{}", '{"a": 1}'))
    assert not replies.admits(reply.replace("{}", '{"a": 2}'))
    assert (replies.parse([good]).reasoning, replies.parse([good]).text) == ("Hm.", '{"a": 1}')


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{{ '[TOOL' + '_CALLS]' }}[{{ c.function | tojson }}]", "mistral"),
        ("<tool_call>{{ c.function | tojson }}</tool_call>", "hermes"),
        ("<tool_call>{{ c.function | tojson }}</other>", "generic"),
        ("<tool_call>{{ c }}", "generic"),
        (
            "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
            "{{ '\\n' }}<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v }}</arg_value>\n"
            "{% endfor %}</tool_call>",
            "glm-4.5",
        ),
        (
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>"
            "{{ c.function.name }}\n"
            "{{ '```json\\n' + c.function.arguments }}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            "deepseek-v3",
        ),
    ],
)
def test_the_tool_format_is_the_one_that_parses_back(written, expected):
    loop = "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    model = Model(loop + written + "{% endfor %}{% endfor %}")
    assert model.template.formats["tool_format"] == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{# tools <tool_call> <think> #}{{ messages[0].content }}", "generic"),
        ("{{ tools }}{{ messages[0].content }} Call with <tool_call>.", "hermes"),
    ],
)
def test_only_what_a_template_renders_decides(source, expected):
    assert Model(source).template.formats == {"tool_format": expected, "thought_format": None}


def test_formats_have_names_of_their_own():
    assert len({each.name for each in TOOL_FORMATS}) == len(TOOL_FORMATS)


def test_each_format_has_a_real_template():
    assert {each.name for each in TOOL_FORMATS} == {form for form, _ in TEMPLATES.values()} - {
        "generic"
    }


def test_a_thought_may_be_followed_by_an_answer_in_text_tags():
    loop = "{% for m in messages %}<|START_TEXT|>{{ m.content }}<|END_TEXT|>{% endfor %}"
    shape = Model(loop + "<|START_THINKING|>").template.render(Chat(ASK)).shape
    parsed, _ = parse(shape, "Hm.<|END_THINKING|><|START_TEXT|>At four.<|END_TEXT|>")
    assert (parsed.reasoning, parsed.text) == ("Hm.", "At four.")


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ({"open": "<muse>", "close": "</muse>"}, ("Hm.", "At four.")),
        ({"open_pattern": "<muse.?>", "close": "</muse>"}, ("", "<muse>Hm.</muse>At four.")),
    ],
)
def test_a_checkpoint_may_declare_the_tags_of_its_thoughts(field, expected):
    declared = {"start_anchor": "assistant", "fields": {"thinking": field, "content": {}}}
    model = Model("{{ messages[0].content }}", response_template=declared)
    parsed, _ = parse(model.template.render(Chat(ASK)).shape, "<muse>Hm.</muse>At four.")
    assert (parsed.reasoning, parsed.text) == expected
