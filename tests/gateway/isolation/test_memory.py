"""What requests make the server hold is bounded, one by one and all together."""

import contextlib
import json
import socket

import pytest

from tests.support import hostile
from tests.support.server import ASK, CHAT, TEXT, sse_data, wait_until

HELD = "tidemill_request_memory_bytes"
TOOL = {"type": "function", "function": {"name": "tide"}}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (TEXT, {"prompt": "a", "user": [0] * 600_000}, "limit of 524288 values"),
        (TEXT, {"prompt": "a", "stop": [0] * 400_000}, "400000 stop strings"),
        (CHAT, {"messages": ASK, "tools": [TOOL] * 513}, "513 tools"),
        ("/tokenize", {"messages": [0] * 5000}, "5000 messages"),
        ("/tokenize", {"prompt": "a", "chat_template_kwargs": {"url": "a" * 5_000_000}}, "text"),
        ("/tokenize", {"prompt": "1" * 1_100_000}, "limit of 1048576 prompt tokens"),
        (TEXT, {"prompt": [5] * 9000, "n": 128, "prompt_logprobs": 20}, "1048576 logprobs"),
    ],
)
def test_a_limit_is_named(shared, path, body, cause):
    assert cause in shared("a").refusal(path, **body)["message"]
    wait_until(lambda: shared("a").metric(HELD) == 0)


def test_bodies_on_their_way_leave_room_for_another_key(shared):
    mine, size = shared("a"), 30_000_000
    large = {"prompt": "a", "max_tokens": 1, "user": "x" * 4_000_000}
    with contextlib.ExitStack() as stack:
        for count in (1, 2):
            link = stack.enter_context(socket.create_connection(("127.0.0.1", mine.port)))
            link.sendall(mine.head(TEXT, size + 1) + b" " * size)
            wait_until(lambda count=count: mine.metric(HELD) == count * 4 * size)
        larger = json.dumps(large).encode().ljust(size)
        refused = mine.http.post(TEXT, content=larger, headers=mine.headers)
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "memory_full")
        assert mine.http.post(TEXT, content=larger, headers=shared("b").headers).is_success
        assert mine.complete(max_tokens=1)["finish_reason"]
    wait_until(lambda: mine.metric(HELD) == 0)


def test_a_stream_that_repeats_its_result_costs_in_proportion_to_it(shared):
    def stream(tokens):
        settings = {"max_new_tokens": tokens, "ignore_eos": True, "temperature": 0}
        body = hostile.MANY_SCORES | {"sampling_params": settings, "logprob_start_len": -1}
        body["token_ids_logprob"] = list(range(100))
        return shared("a").send("/generate", **body).text, body

    (short, _), (long, body) = stream(60), stream(600)
    assert len(long) < 15 * len(short)
    *_, last = events = sse_data(long)
    assert [len(each["output_ids"]) for each in events[:9]] == list(range(1, 10))
    whole = shared("a").post("/generate", **body | {"stream": False})
    for key in ("output_token_ids_logprobs", "finish_reason"):
        assert last["meta_info"][key] == whole["meta_info"][key]


@pytest.mark.slow
def test_only_scores_that_are_held_count(shared):
    body = {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 400, "ignore_eos": True}
    assert "logprobs at once" in shared("a").refusal(TEXT, **body)["message"]
    assert "error" not in shared("a").stream(TEXT, **body)[-1]


@pytest.mark.parametrize(
    "head",
    [
        b"GET /v1/models HTTP/1.1\r\nx-note: " + b"a" * 70_000 + b"\r\n\r\n",
        b"GET /v1/models HTTP/1.1\r\nx-note: " + b"a" * 4_000_000,
        b"GET /v1/models HTTP/1.1\r\n" + b"a: b\r\n" * 20_000 + b"\r\n",
        b"GET /" + b"a" * 1_000_000,
    ],
    ids=["long", "endless", "many", "path"],
)
def test_large_headers_get_431(shared, head):
    with socket.create_connection(("127.0.0.1", shared("a").port), timeout=60) as link:
        link.sendall(head)
        reply = link.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 431")
    assert "65536 bytes" in json.loads(reply.partition(b"\r\n\r\n")[2])["error"]["message"]


def test_headers_under_the_limit_pass_and_endless_trailers_do_not(shared):
    mine = shared("a")
    for _ in range(3):
        assert mine.post(TEXT, {"x-note": "a" * 60_000}, prompt="a", max_tokens=1)
    head = mine.head(TEXT, 0).replace(b"content-length: 0", b"transfer-encoding: chunked")
    with socket.create_connection(("127.0.0.1", mine.port), timeout=60) as link:
        link.sendall(head + b"1\r\n{\r\n0\r\nx-note: ")
        with pytest.raises(ConnectionError):
            link.sendall(b"a" * 50_000_000)
