import contextlib
from unittest import mock

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from backends.contract.errors import RequestError
from backends.contract.sender import IgnoredFields
from gateway.config.schema import Limits
from gateway.dialects.openai.chat import ChatBody
from gateway.dialects.openai.completions import CompletionBody
from gateway.http import documents
from gateway.http.attachments import find_attachments
from gateway.http.documents import count_values, measure_text, parse_object
from gateway.http.fields import UnknownFieldLog, validate
from tests.support.third_party import third_party_file

pytestmark = pytest.mark.in_process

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


def parse(kind, document):
    return validate(kind, document, Limits(), UnknownFieldLog(), IgnoredFields())


@settings(max_examples=600)
@pytest.mark.parametrize("kind", VALID)
@given(data=st.data())
def test_any_json_is_a_request_or_a_named_refusal(kind, data):
    name = data.draw(
        st.sampled_from([*kind.model_fields, *kind.refused_unless, *kind.reported_unless])
    )
    document, outcome = VALID[kind] | {name: data.draw(json_values)}, None
    with contextlib.suppress(RequestError):
        outcome = parse(kind, document).to_request(Limits())
    assert outcome is None or outcome.choices >= 1


@pytest.mark.parametrize(
    ("kind", "schema"),
    [(ChatBody, "CreateChatCompletionRequest"), (CompletionBody, "CreateCompletionRequest")],
)
def test_every_field_of_openai_is_honoured_refused_or_reported(kind, schema):
    definitions = orjson.loads(third_party_file("openai/schemas.json").read_bytes())["$defs"]

    def names(node):
        node = definitions[node["$ref"].split("/")[-1]] if "$ref" in node else node
        return set(node.get("properties", ())).union(*map(names, node.get("allOf", ())))

    assert names(definitions[schema]) <= {
        *kind.model_fields,
        *kind.refused_unless,
        *kind.reported_unless,
    }


def test_an_error_points_into_the_message():
    messages = [{"role": "user", "content": [{"type": "text", "text": 5}]}]
    with pytest.raises(RequestError, match=r"^messages\[0\]\.content\[0\]\.text: .* valid string"):
        parse(ChatBody, {"messages": messages})


@pytest.mark.parametrize(("depth", "accepted"), [(63, True), (64, False), (5000, False)])
def test_json_depth(depth, accepted):
    body = b'{"a":' + b"[" * depth + b"]" * depth + b"}"
    with contextlib.nullcontext() if accepted else pytest.raises(RequestError, match="64 levels"):
        assert measure_text(parse_object(body, Limits()), [], Limits()) == 1


awkward_text = st.text('a"\\,[{', max_size=6)


@given(
    st.recursive(
        st.integers(0, 9) | awkward_text,
        lambda inner: (
            st.lists(inner, min_size=1) | st.dictionaries(awkward_text, inner, min_size=1)
        ),
    ),
    st.integers(1, 9),
)
def test_values_are_counted_wherever_the_pieces_are_cut(value, piece_bytes):
    def count(node):
        inner = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        return 1 + sum(map(count, inner))

    with mock.patch.object(documents, "_CHUNK_BYTES", piece_bytes):
        assert count_values(orjson.dumps(value), Limits()) == count(value)


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": [0] * 5000},
        {"logit_bias": {str(token): "a" for token in range(5000)}},
        {"messages": [{"role": "user", "content": [0] * 5000}]},
        {"messages": [{"role": "assistant", "tool_calls": [{}] * 5000}]},
        {"structured_outputs": {"choice": [0] * 5000}},
    ],
)
def test_validation_stops_at_the_first_wrong_item(fields):
    with pytest.raises(ValidationError) as caught:
        ChatBody.model_validate(VALID[ChatBody] | fields)
    assert caught.value.error_count() < 4


LONG = "A" * 200
PICTURE = {"type": "image_url", "image_url": {"url": LONG}}


@pytest.mark.parametrize(
    ("fields", "fits"),
    [
        ({"messages": [{"content": [PICTURE]}]}, True),
        ({"messages": [{"content": [{"type": "input_video", "data": LONG}]}]}, True),
        ({"messages": [{"content": [PICTURE | {"data": LONG}]}]}, False),
        ({"messages": [{"content": [{"type": "text", "url": LONG}]}]}, False),
        ({"chat_template_kwargs": {"data": LONG}}, False),
        ({"chat_template_kwargs": {LONG: 1}}, False),
        ({"tools": [PICTURE]}, False),
    ],
)
def test_only_the_source_of_a_media_part_is_no_text(fields, fits):
    with contextlib.nullcontext() if fits else pytest.raises(RequestError, match="150 bytes"):
        assert (
            measure_text(
                fields, find_attachments(fields, ChatBody.attachments), Limits(text_bytes=150)
            )
            < 100
        )


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody])
@pytest.mark.parametrize("name", ["stop", "stop_token_ids"])
def test_a_long_list_is_refused_before_its_items_are_read(kind, name):
    with pytest.raises(RequestError, match="exceed the limit"):
        parse(kind, VALID[kind] | {name: [None] * 2000})
