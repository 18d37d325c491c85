"""Ordinary requests pass the default limits, and a refusal names the key that would admit it."""

import pytest

from backends.contract.errors import RequestError
from gateway.config.schema import Limits
from gateway.serving.memory import RequestAllowance, RequestMemory
from tests.support.server import ASK, CHAT, TEXT, Server

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
TOOL = {"type": "function", "function": {"name": "tide"}}
CONFIG = """
[limits]
header_bytes = 1024
body_bytes = 4000
json_values = 100
json_depth = 6
text_bytes = 1000
messages = 2
tools = 1
prompt_tokens = 50
scores = 10
choices = 4
inputs = 3
input_bytes = 2000
input_tokens = 20
top_logprobs = 2
stop_strings = 1
stop_string_length = 4
bias_entries = 1

[[backends]]
model = "{model}"
served_model_name = "chat"
max_waiting = 3

[[backends]]
model = "{model}"
served_model_name = "embed"
task = "embed"
embed_token_ids = true
"""


def text_of(size):
    return ("The tide turns the wheel of the mill. " * size)[:size]


def test_32_prompts_with_8_choices_each(tiny_server):
    prompts = [f"Tide {number}" for number in range(32)]
    reply = tiny_server("plain").post(TEXT, prompt=prompts, n=8, max_tokens=1)
    assert len(reply["choices"]) == 256


@pytest.mark.parametrize("path", [EMBED, "/api/embed"])
@pytest.mark.slow
def test_2048_texts_of_2_kib_to_embed(retriever, path):
    # Words that a tokenizer cannot split are one token each, so the model has little to do.
    texts = [f"{number:04}" + "x" * 2044 for number in range(2048)]
    reply = retriever("embed").post(path, input=texts, dimensions=1)
    assert len(reply.get("data") or reply["embeddings"]) == 2048


@pytest.mark.slow
def test_1000_documents_of_5_kib_to_rerank(retriever):
    documents = [text_of(5120)] * 1000
    reply = retriever("rerank").post(RERANK, query="a", documents=documents, max_tokens_per_doc=1)
    assert len(reply["results"]) == 1000


def test_such_lists_fit_uncut():
    """Code and numbers can take a token for every two bytes."""
    allowance = RequestAllowance(RequestMemory(Limits().request_memory), Limits(), "key")
    for _ in range(1000):
        allowance.hold_input_tokens(5120 // 2)
    with pytest.raises(RequestError, match=r"limits\.input_tokens"):
        allowance.hold_input_tokens(Limits().input_tokens)


@pytest.fixture(scope="module")
def narrow(tiny_chat, tmp_path_factory):
    config = tmp_path_factory.mktemp("narrow") / "tidemill.toml"
    config.write_text(CONFIG.format(model=tiny_chat))
    with Server("--config", config) as running:
        yield running


@pytest.mark.parametrize(
    ("key", "path", "body"),
    [
        ("limits.header_bytes", TEXT, {"headers": {"x-note": "a" * 2000}}),
        ("limits.body_bytes", TEXT, {"prompt": "a" * 5000}),
        ("limits.json_values", TEXT, {"prompt": [5] * 200}),
        ("limits.json_depth", TEXT, {"prompt": [[[[[[[5]]]]]]]}),
        ("limits.text_bytes", TEXT, {"prompt": "a" * 1001}),
        ("limits.text_bytes", EMBED, {"input": ["a" * 1001]}),
        ("limits.messages", CHAT, {"messages": ASK * 3}),
        ("limits.messages", "/v1/messages", {"messages": ASK * 3, "max_tokens": 1}),
        ("limits.tools", CHAT, {"messages": ASK, "tools": [TOOL] * 2}),
        ("limits.prompt_tokens", TEXT, {"prompt": [5] * 51}),
        ("limits.scores", TEXT, {"prompt": [5] * 20, "prompt_logprobs": 1}),
        ("limits.choices", CHAT, {"messages": ASK, "n": 5}),
        ("limits.choices", TEXT, {"prompt": ["a"] * 3, "n": 2}),
        ("limits.choices", "/generate", {"text": ["a"] * 5}),
        ("max_waiting", TEXT, {"prompt": "a", "n": 4}),
        ("limits.inputs", EMBED, {"input": ["a"] * 4}),
        ("limits.inputs", RERANK, {"query": "a", "documents": ["a"] * 4}),
        ("limits.input_bytes", EMBED, {"input": ["a" * 900] * 3}),
        ("limits.input_tokens", EMBED, {"input": [[5] * 11] * 2}),
        ("limits.top_logprobs", TEXT, {"prompt": "a", "logprobs": 3}),
        ("limits.top_logprobs", CHAT, {"messages": ASK, "logprobs": True, "top_logprobs": 3}),
        ("limits.top_logprobs", "/api/chat", {"messages": ASK, "top_logprobs": 3}),
        ("limits.stop_strings", TEXT, {"prompt": "a", "stop": ["a", "b"]}),
        ("limits.stop_strings", "/api/chat", {"messages": ASK, "options": {"stop": ["a", "b"]}}),
        ("limits.stop_string_length", TEXT, {"prompt": "a", "stop": "abcde"}),
        ("limits.bias_entries", TEXT, {"prompt": "a", "logit_bias": {"1": 1, "2": 1}}),
    ],
)
def test_a_refusal_names_its_key(narrow, key, path, body):
    response = narrow.send(path, model="embed" if path == EMBED else "chat", **body)
    assert response.is_client_error
    assert f"({key})" in response.text
