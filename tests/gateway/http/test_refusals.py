import contextlib
import http.client
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import QUICK
from tests.support.server import ASK, CHAT, STORY, TEXT, Server, wait_until

BAD_VALUES = [
    ("prompt", []),
    ("prompt", ""),
    ("prompt", [49152]),
    ("prompt", [-1]),
    ("prompt", [1.5]),
    ("prompt", ["a", 1]),
    ("temperature", -1),
    ("temperature", "hot"),
    ("top_p", 1.1),
    ("top_k", -2),
    ("min_p", 2),
    ("repetition_penalty", 0),
    ("presence_penalty", 3),
    ("seed", 2**70),
    ("max_tokens", -2),
    ("max_tokens", True),
    ("min_tokens", 9000),
    ("n", 0),
    ("n", 513),
    ("logprobs", 21),
    ("stop", ["a"] * 33),
    ("stop", "a" * 257),
    ("stop", [""]),
    ("stop_token_ids", [10**6]),
    ("logit_bias", {"49152": 1}),
    ("logit_bias", {"word": 1}),
    ("logit_bias", {"1": 101}),
    ("logit_bias", dict.fromkeys(map(str, range(1025)), 1)),
    ("suffix", "end"),
    ("best_of", 3),
    ("use_beam_search", True),
]


def test_a_bad_value_is_named_and_spares_its_neighbour(server):
    alone = server.complete(max_tokens=60)
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(server.complete, max_tokens=60)
        for name, value in BAD_VALUES:
            error = server.refusal(TEXT, **{"prompt": STORY, "stream": True, name: value})
            assert error["param"] == name, error
        assert neighbour.result() == alone
    server.wait_until_idle()


@pytest.mark.parametrize(
    "fields",
    [
        {"store": True},
        {"modalities": ["text", "audio"]},
        {"chat_template": "{{ 1 }}"},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"top_logprobs": 3},
        {"messages": []},
        {"messages": ASK * 4097},
        {"messages": [{"role": "wizard", "content": "a"}]},
        {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
    ],
)
def test_what_chat_cannot_honour_is_refused(quick, fields):
    assert quick.refusal(CHAT, **{"messages": ASK} | fields)["param"] in fields


@pytest.mark.parametrize(
    "request_", [{"prompt": "sea " * 9000}, {"prompt": [5] * 8192, "max_tokens": 32000}]
)
def test_overflow_uses_the_words_that_clients_match(quick, request_):
    error = quick.refusal(TEXT, stream=True, **request_)
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 8192 tokens")


def test_an_unknown_model_names_the_served_ones(quick):
    with pytest.raises(openai.NotFoundError, match=QUICK):
        quick.client.chat.completions.create(model="other", messages=ASK)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"prompt": [', "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "' + b"a" * (5 << 20) + b'"}', "limit of 4194304 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_body_is_named(quick, body, cause):
    response = quick.http.post(TEXT, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.fixture(scope="module")
def cramped(tiny_chat, tmp_path_factory):
    config = tmp_path_factory.mktemp("cramped") / "tidemill.toml"
    config.write_text("[limits]\nbody_bytes = 1000\nbody_seconds = 1\nstall_seconds = 2")
    flags = ("--config", config, "--max-num-seqs", 1, "--max-waiting", 2)
    with Server(tiny_chat, *flags) as running:
        yield running


ENDLESS = {"prompt": "a", "max_tokens": 32000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_gives_429_and_hanging_up_empties_it(cramped, stream):
    before = cramped.metric("vllm:generation_tokens_total")
    with cramped.open_socket(TEXT, **ENDLESS, stream=stream):
        wait_until(lambda: cramped.metric("vllm:num_requests_running") == 1)
        assert 0 < cramped.metric("vllm:kv_cache_usage_perc") <= 1
        with cramped.open_socket(TEXT, **ENDLESS, stream=stream, n=2):
            wait_until(lambda: cramped.metric("vllm:num_requests_waiting") == 2)
            response = cramped.send(TEXT, prompt="a", stream=stream)
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        wait_until(lambda: cramped.metric("vllm:num_requests_waiting") == 0)
    cramped.wait_until_idle()
    assert cramped.metric("vllm:generation_tokens_total") - before < 32000
    assert cramped.complete(max_tokens=2)["finish_reason"] == "length"


def test_a_full_queue_still_lets_a_session_resume_and_names_an_unknown_model(cramped):
    body = {"prompt": "a", "max_tokens": 3}
    chunks = cramped.stream(TEXT, session_id="kept", **body)
    with cramped.open_socket(TEXT, **ENDLESS):
        wait_until(lambda: cramped.metric("vllm:num_requests_running") == 1)
        with cramped.open_socket(TEXT, **ENDLESS, n=2):
            wait_until(lambda: cramped.metric("vllm:num_requests_waiting") == 2)
            assert cramped.stream(TEXT, session_id="kept", **body) == chunks
            assert cramped.stream(TEXT, {"X-Session-Id": "kept"}, **body) == chunks
            assert cramped.refusal(TEXT, 404, model="other", **body)["code"] == "model_not_found"
            assert cramped.refusal(TEXT, 400, model=["other"], **body)["param"] == "model"
            assert cramped.refusal(CHAT, 429, messages=ASK)["code"] == "queue_full"
    cramped.wait_until_idle()


@pytest.mark.parametrize("chunked", [True, False])
def test_a_large_body_gets_413(cramped, chunked):
    body = b" " * 1001
    assert cramped.http.post(TEXT, content=iter([body]) if chunked else body).status_code == 413


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
            b"HTTP/1.1 408",
        ),
        (b"POST /v1/comp", b""),
    ],
)
def test_a_slow_sender_is_dropped(cramped, sent, answer):
    with socket.create_connection(("127.0.0.1", cramped.port), timeout=30) as connection:
        connection.sendall(sent)
        assert connection.recv(12) == answer


@pytest.mark.parametrize("trickle", [b"GET /v1/mo", b"\r\n"])
def test_the_time_for_headers_runs_from_their_first_byte(cramped, trickle):
    """An idle connection must outlast a load balancer's, or the two race to close it."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", cramped.port)) as idle:
        idle.request("GET", "/v1/models")
        idle.getresponse().read()
        with socket.create_connection(("127.0.0.1", cramped.port), timeout=30) as silent:
            assert silent.recv(1) == b""
        idle.request("GET", "/v1/models")
        assert idle.getresponse().read()
        idle.sock.settimeout(30)
        idle.sock.sendall(trickle)
        assert idle.sock.recv(1) == b""


def test_a_stalled_reader_is_dropped_and_its_work_cancelled(cramped):
    before = cramped.metric("vllm:generation_tokens_total")
    with cramped.open_socket(TEXT, **ENDLESS, stream=True, logprobs=20):
        wait_until(lambda: cramped.metric("vllm:num_requests_running") == 1)
        cramped.wait_until_idle()
    assert cramped.metric("vllm:generation_tokens_total") - before < 32000
