"""For random schemas: each spelling of a valid value passes the grammar and parses back, and
nothing that passes is invalid."""

import json
import random

import jsonschema
import pytest

from backends.chat.formats.families import TOOL_FORMATS
from backends.contract.request import Chat, Constraint, Tools
from tests.support.random_schemas import Speller, mutated, random_object
from tests.support.templates import call, calls_in, model_for, model_of, says, tool

ASK = [says("user", "Go on.")]
SEEDS = [range(6), pytest.param(range(6, 60), marks=pytest.mark.slow)]
each_format = pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
each_seed = pytest.mark.parametrize("seeds", SEEDS, ids=str)


def is_valid(value, schema):
    validator = jsonschema.Draft202012Validator
    return validator(schema, format_checker=validator.FORMAT_CHECKER).is_valid(value)


def replies_to(form, schema, choice):
    tools = Tools([tool("f", schema, strict=True)], choice, parallel=choice == "auto")
    return model_for(form).replies(Chat(ASK, tools=tools), form=form)


def spelled(form, arguments, draw):
    usual = form.write([call("f", arguments)])
    own = Speller(draw).arguments(arguments, form.arguments)
    before, _, after = usual.rpartition(form.arguments.write(arguments))
    return before + own + after


@each_format
@each_seed
def test_valid_arguments_pass_in_any_order_and_spelling(form, seeds):
    for seed in seeds:
        draw = random.Random(seed)
        schema, value = random_object(draw)
        replies = replies_to(form, schema, draw.choice(["auto", "required"]))
        for arguments in [value() for _ in range(5)]:
            assert is_valid(arguments, schema)
            reply = spelled(form, arguments, draw)
            assert replies.admits_in_any_tokens(reply), (seed, reply)
            parsed = replies.parse([reply])
            assert parsed == replies.parse(list(reply)), (seed, reply)
            # As text, so that order counts, and 1 and true differ.
            assert json.dumps(calls_in(parsed)) == json.dumps([("f", arguments)]), (seed, reply)


@each_format
@each_seed
def test_invalid_arguments_never_arrive(form, seeds):
    refused = 0
    for seed in seeds:
        draw = random.Random(seed)
        schema, value = random_object(draw)
        replies = replies_to(form, schema, "required")
        changed = [mutated(draw, value()) for _ in range(12)]
        written = [spelled(form, each, draw) for each in changed if isinstance(each, dict)]
        admitted = list(filter(replies.admits_in_any_tokens, written))
        refused += len(written) - len(admitted)
        # Between tags, 7 is also a spelling of "7". So what arrives counts, not what was meant.
        for reply in filter(None, [*admitted, replies.sampled(draw), replies.sampled(draw)]):
            [(_, arguments)] = calls_in(replies.parse(list(reply)))
            assert is_valid(arguments, schema), (seed, reply)
    assert refused > len(seeds)


def in_schemas_order(value, schema):
    schema = schema.get("anyOf", [schema])[0]
    if "anyOf" in schema:
        return in_schemas_order(value, schema)
    if isinstance(value, list):
        return [in_schemas_order(each, schema["items"]) for each in value]
    if not isinstance(value, dict):
        return value
    named = schema["properties"]
    return {key: in_schemas_order(value[key], named[key]) for key in named if key in value} | {
        key: each for key, each in value.items() if key not in named
    }


@pytest.mark.parametrize("seed", range(20))
def test_an_answer_has_any_escapes_and_the_schemas_order(seed):
    draw = random.Random(seed)
    schema, value = random_object(draw)
    replies = model_of("Qwen2.5").replies(Chat(ASK), Constraint("json", schema))
    speller = Speller(draw, is_fixed=True)
    for _ in range(5):
        shuffled = value()
        answer = in_schemas_order(shuffled, schema)
        assert replies.admits_in_any_tokens(speller.value(answer))
        assert replies.admits_in_any_tokens(json.dumps(shuffled)) == (
            json.dumps(shuffled) == json.dumps(answer)
        )
        changed = mutated(draw, answer)
        assert is_valid(changed, schema) or not replies.admits_in_any_tokens(speller.value(changed))
