"""Whatever an upstream sends, the gateway stays well and the client gets a 502."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.upstream.lines import LONGEST_LINE, event_data
from tests.support.server import ASK, CHAT, TEXT, Server, wait_until

MODELS = {"data": [{"id": "u", "owned_by": "tidemill", "max_model_len": 9}]}
TOKEN = {
    "token": "a",
    "logprob": -1,
    "bytes": [97],
    "top_logprobs": [{"token": "b", "logprob": -2.0}],
}
CALL = {"index": 0, "id": "c", "function": {"name": "tide", "arguments": "{}"}}
CHAT_EVENT = {
    "choices": [
        {
            "index": 0,
            "delta": {"content": "a", "reasoning": "b", "tool_calls": [CALL]},
            "logprobs": {"content": [TOKEN]},
            "finish_reason": "stop",
        }
    ],
    "usage": {
        "prompt_tokens": 1,
        "completion_tokens": 1,
        "prompt_tokens_details": {"cached_tokens": 0},
    },
}
SCORES = {
    "tokens": ["a"],
    "token_logprobs": [-1.0],
    "top_logprobs": [{"a": -1.0}],
    "text_offset": [0],
}
TEXT_EVENT = {"choices": [{"index": 0, "text": "a", "logprobs": SCORES, "finish_reason": "stop"}]}
CONFIG = """
[[keys]]
key = "plain"
[[keys]]
key = "frugal"
tokens_per_minute = 100
[[backends]]
kind = "upstream"
served_model_name = "m"
url = "http://127.0.0.1:{port}"
health_seconds = 0.05
"""


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, json.dumps(self.server.models).encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self._send(*self.server.reply)

    def _send(self, status, body):
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.models = MODELS
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def front(upstream, tmp_path_factory):
    config = tmp_path_factory.mktemp("front") / "tidemill.toml"
    config.write_text(CONFIG.format(port=upstream.server_port))
    with Server("--config", config) as running:
        yield running.asking("m", "plain")
        assert "Traceback" not in running.log


def as_stream(event):
    return 200, f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode()


def with_each_value_spoilt(node):
    wrong = {
        str: [5, "\ud800"],
        int: ["1", 2**70],
        float: ["1"],
        list: [5, {"a": 1}],
        dict: [5, [1]],
    }
    yield from wrong[type(node)]
    if isinstance(node, dict):
        for key, value in node.items():
            yield from (node | {key: each} for each in with_each_value_spoilt(value))
    elif isinstance(node, list):
        yield from ([each] for each in with_each_value_spoilt(node[0]))


@pytest.mark.parametrize(
    ("path", "body", "event"),
    [
        (CHAT, {"messages": ASK, "logprobs": True}, CHAT_EVENT),
        (TEXT, {"prompt": "a", "logprobs": 1}, TEXT_EVENT),
    ],
)
def test_any_wrong_value_in_an_event_is_a_502(upstream, front, path, body, event):
    upstream.reply = as_stream(event)
    assert front.post(path, **body)["choices"][0]["finish_reason"] == "stop"
    stray = {"choices": [*event["choices"], event["choices"][0] | {"index": 7}]}
    for spoilt in [stray, *with_each_value_spoilt(event)]:
        upstream.reply = as_stream(spoilt)
        assert front.send(path, **body).status_code == 502, spoilt


def test_a_malformed_list_of_models_fails_health_and_nothing_else(upstream, front):
    for spoilt in [{"data": ["u"]}, *with_each_value_spoilt(MODELS)]:
        upstream.models = spoilt
        wait_until(lambda: front.status("/health") == 503)
        for path in ("/metrics", "/v1/models", "/v1/runtime"):
            assert front.http.get(path, headers=front.headers).status_code == 200
        upstream.models = MODELS
        wait_until(lambda: front.status("/health") == 200)


@pytest.mark.parametrize("status", [200, 400])
def test_a_line_without_end_is_a_502(upstream, front, status):
    upstream.reply = status, b"data: " + b"a" * LONGEST_LINE
    assert str(LONGEST_LINE) in front.refusal(TEXT, 502, prompt="a")["message"]


def test_an_error_that_cannot_be_encoded_keeps_its_status(upstream, front):
    upstream.reply = 400, b'{"error": {"message": "\\ud800"}}'
    assert front.refusal(TEXT, prompt="a")["message"] == "no reason given"


def test_an_upstream_that_tells_no_usage_is_charged_by_estimate(upstream, front):
    upstream.reply, frugal = as_stream(TEXT_EVENT), front.asking("m", "frugal")
    frugal.post(TEXT, prompt="tide " * 200)
    assert frugal.refusal(TEXT, 429, prompt="a")["code"] == "rate_limit_exceeded"


@settings(max_examples=60)
@given(cuts=st.lists(st.integers(0, 40)))
async def test_events_do_not_depend_on_the_chunks(cuts):
    text = b": ping\r\n\r\ndata: one\r\n\r\ndata:two\n\ndata: [DONE]\n\n"

    async def chunks():
        edges = [0, *sorted(cuts), len(text)]
        for start, end in itertools.pairwise(edges):
            yield text[start:end]

    assert [data async for data in event_data(chunks())] == [b"one", b"two", b"[DONE]"]


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 9 tokens. However, your request has 12 tokens.",
        "The input (12 tokens) is longer than the model's context length (9 tokens).",
        "request (12 tokens) exceeds the available context size (9 tokens), try increasing it",
    ],
    ids=["vllm", "sglang", "llama.cpp"],
)
def test_an_upstreams_overflow_gets_the_form_that_agents_know(upstream, front, message):
    upstream.reply = 400, json.dumps({"error": {"code": 400, "message": message}}).encode()
    body = {"messages": ASK, "max_tokens": 32000}
    assert front.refusal(CHAT, **body)["code"] == "context_length_exceeded"
    assert front.refusal("/v1/messages", **body)["message"].startswith("prompt is too long")
