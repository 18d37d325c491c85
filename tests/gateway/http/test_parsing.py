import contextlib

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.contract.errors import RequestError
from gateway.config.schema import Limits
from gateway.dialects.openai.chat import ChatBody
from gateway.dialects.openai.completions import CompletionBody
from gateway.http.body import parse_object
from gateway.http.fields import UnknownFields, parse
from tests.support.shared import shared_data

VALID = {
    ChatBody: {"messages": [{"role": "user", "content": "a"}]},
    CompletionBody: {"prompt": "a"},
}
keys = st.sampled_from(["type", "role", "content", "text", "function", "name", "1", "enabled"])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**63 - 1) | st.floats(-9, 1e30) | keys,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=600)
@pytest.mark.parametrize("kind", VALID)
@given(data=st.data())
def test_any_json_is_a_request_or_a_named_refusal(kind, data):
    name = data.draw(st.sampled_from([*kind.model_fields, *kind.refused]))
    document, outcome = VALID[kind] | {name: data.draw(json_values)}, None
    with contextlib.suppress(RequestError):
        outcome = parse(kind, document, UnknownFields()).to_request(Limits())
    assert outcome is None or outcome.choices >= 1


@pytest.mark.parametrize(
    ("kind", "schema"),
    [(ChatBody, "CreateChatCompletionRequest"), (CompletionBody, "CreateCompletionRequest")],
)
def test_every_field_of_openai_is_honoured_or_refused(kind, schema):
    definitions = orjson.loads(shared_data("openai/schemas.json").read_bytes())["$defs"]

    def names(node):
        node = definitions[node["$ref"].split("/")[-1]] if "$ref" in node else node
        return set(node.get("properties", ())).union(*map(names, node.get("allOf", ())))

    assert names(definitions[schema]) <= {*kind.model_fields, *kind.refused}


def test_an_error_points_into_the_message():
    messages = [{"role": "user", "content": [{"type": "text", "text": 5}]}]
    with pytest.raises(RequestError, match=r"^messages\[0\]\.content\[0\]\.text: .* valid string"):
        parse(ChatBody, {"messages": messages}, UnknownFields())


@pytest.mark.parametrize(("depth", "accepted"), [(63, True), (64, False), (5000, False)])
def test_json_depth(depth, accepted):
    body = b'{"a":' + b"[" * depth + b"]" * depth + b"}"
    with contextlib.nullcontext() if accepted else pytest.raises(RequestError, match="64 levels"):
        assert "a" in parse_object(body, Limits())
