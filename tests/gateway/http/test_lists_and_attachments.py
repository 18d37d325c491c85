"""Limits that each API's body has to declare in its own shape."""

import pytest

from tests.support.server import ASK, CHAT

LONG = "A" * 2000
SOURCE = {"type": "base64", "media_type": "image/png", "data": LONG}


@pytest.fixture(scope="module")
def strict(in_process, quick_backend):
    limits = "[limits]\ntext_bytes = 1000\nstop_strings = 2\nbias_entries = 2\n"
    with in_process(limits + quick_backend()) as running:
        yield running


def history(key, part):
    """An earlier turn with this part, which a text model reads as a note."""
    turns = [{"role": "user", "content": [part]}, {"role": "assistant", "content": "I see."}, *ASK]
    return {key: turns, "max_tokens": 1, "max_output_tokens": 1}


def tool_result(block):
    return {"type": "tool_result", "tool_use_id": "c", "content": [block]}


@pytest.mark.parametrize(
    ("path", "key", "part"),
    [
        (CHAT, "messages", {"type": "file", "file": {"file_data": LONG}}),
        ("/v1/responses", "input", {"type": "input_image", "image_url": LONG}),
        ("/v1/messages", "messages", {"type": "image", "source": SOURCE}),
        ("/v1/messages", "messages", tool_result({"type": "document", "source": SOURCE})),
    ],
)
def test_an_attachment_is_no_text(strict, path, key, part):
    assert strict.post(path, **history(key, part))["usage"]


def test_an_image_for_ollama_is_no_text(strict):
    turns = [{"role": "user", "images": [LONG]}, {"role": "assistant", "content": "I see."}, *ASK]
    assert strict.post("/api/chat", messages=turns, options={"num_predict": 1}, stream=False)[
        "done"
    ]
    assert "text_bytes" in strict.refusal("/api/chat", messages=ASK, images=[LONG])


def test_a_document_of_plain_text_is_text(strict):
    document = {"type": "document", "source": {"type": "text", "data": LONG}}
    error = strict.refusal("/v1/messages", **history("messages", document))
    assert "text_bytes" in error["message"]


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"stop": ["a", "b", "c"]}, "limits.stop_strings"),
        ({"stop_token_ids": [5, 6, 7]}, "limits.bias_entries"),
        ({"logit_bias": {"5": 1, "6": 1, "7": 1}}, "limits.bias_entries"),
    ],
)
def test_every_api_bounds_the_sampling_lists(strict, fields, limit):
    for path, body in [
        (CHAT, {"messages": ASK, **fields}),
        ("/v1/completions", {"prompt": "a", **fields}),
        ("/v1/responses", {"input": "a", **fields}),
        ("/v1/messages", {"messages": ASK, "max_tokens": 1, **fields}),
        ("/api/chat", {"messages": ASK, "options": fields}),
        ("/generate", {"text": ["a", "b"], "sampling_params": [{}, fields]}),
    ]:
        assert limit in str(strict.refusal(path, **body)), path
