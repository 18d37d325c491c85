import contextlib
from collections import Counter

import pytest

from backends.contract.errors import RequestError
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.upstream.replies import read_deltas
from backends.upstream.requests import upstream_request
from tests.support.plugin import install_parrot
from tests.support.server import ASK, CHAT, STORY, TEXT, Server, sse_data, wait_until

BACKEND = """
[[backends]]
kind = "upstream"
name = "{name}"
served_model_name = "{model}"
url = "{url}"
api_key = "inner"
health_seconds = {health}
breaker_seconds = 1
"""


def front_of(folder, health=60, **upstreams):
    tables = (
        BACKEND.format(name=n, model="m", url=s.url, health=health) for n, s in upstreams.items()
    )
    (folder / "front.toml").write_text("".join(tables))
    return Server("--config", folder / "front.toml")


@pytest.fixture(scope="module")
def front(server, tmp_path_factory):
    with front_of(tmp_path_factory.mktemp("front"), only=server) as running:
        yield running


BELL = {"tools": [{"type": "function", "function": {"name": "ring"}}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": ASK, "n": 2, "top_k": 5, "logprobs": True, "top_logprobs": 2}),
        (CHAT, {"messages": ASK, "parallel_tool_calls": False, "max_tokens": 60, **BELL}),
        (TEXT, {"prompt": [STORY, "a\u2028b"], "echo": True, "logprobs": 2, "stop": "."}),
        (TEXT, {"prompt": STORY, "logprobs": 3, "top_k": 2, "logprobs_mode": "processed_logprobs"}),
        (TEXT, {"prompt": STORY, "repeat_penalty": 0.1, "repeat_last_n": 2}),
        (
            TEXT,
            {"prompt": STORY, "dry_multiplier": 2, "dry_sequence_breakers": [], "typical_p": 0.5},
        ),
        (TEXT, {"prompt": [5, 6], "structured_outputs": {"choice": ["x", "y"]}}),
    ],
)
def test_a_forwarded_reply_equals_the_direct_one(front, server, path, fields):
    request = {"max_tokens": 6, "seed": 1} | fields
    response, direct = front.send(path, **request), server.post(path, **request)
    assert response.json()["choices"] == direct["choices"]
    assert response.json()["usage"]["total_tokens"] == direct["usage"]["total_tokens"]
    assert response.headers["x-tidemill-backend"] == "only"


def test_refusals_pass_through_and_a_disconnect_cancels_upstream(front, server):
    assert (
        front.refusal(TEXT, prompt=[5] * 9000, max_tokens=9, stream=True)["code"]
        == "context_length_exceeded"
    )
    with front.open_socket(TEXT, prompt="a", max_tokens=8000, ignore_eos=True):
        wait_until(lambda: server.metric("vllm:num_requests_running"))
    server.wait_until_idle()


def test_a_field_that_a_plain_server_would_drop_is_refused():
    request = GenerationRequest(["a"], SamplingParams(top_k=3))
    with pytest.raises(RequestError, match="not known to honour top_k"):
        upstream_request(request, ())
    sent = {"prompt": "a", "top_k": 3, "max_tokens": -1}
    assert upstream_request(request, ["top_k"]) == ("completions", sent)


@pytest.mark.parametrize(
    ("fields", "cause"), [({"logprobs": 1}, "ignored logprobs"), ({"n": 2}, "1 of 2")]
)
async def test_a_field_that_the_upstream_dropped_is_an_error(fields, cause):
    async def events():
        yield b'{"choices": [{"text": "a", "finish_reason": "stop"}]}'

    with pytest.raises(RequestError, match=cause):
        _ = [delta async for delta in read_deltas(events(), GenerationRequest(["a"], **fields))]


@pytest.fixture
def replica(tmp_path):
    (tmp_path / "c.toml").write_text('[[backends]]\nkind = "parrot"\nmodel = "polly"\npause = 0.01')
    plugin = install_parrot(tmp_path)
    return lambda port=None: Server(
        "--config", tmp_path / "c.toml", "--api-key", "inner", env=plugin, port=port
    )


def answered_by(front, prompt):
    response = front.send(TEXT, prompt=prompt)
    assert response.json()["choices"][0]["text"] == prompt + " "
    return response.headers["x-tidemill-backend"]


@pytest.mark.slow
def test_routing_keeps_a_prefix_together_until_its_backend_is_busy(replica, tmp_path):
    with replica() as a, replica() as b, front_of(tmp_path, a=a, b=b) as front:
        assert {answered_by(front, f"p{index}") for index in range(16)} == {"a", "b"}
        assert len({answered_by(front, "x" * 600 + str(index)) for index in range(8)}) == 1
        with contextlib.ExitStack() as stack:
            body = {"prompt": "w " * 9000, "stream": True}
            held = [
                stack.enter_context(front.http.stream("POST", TEXT, json=body)) for _ in range(12)
            ]
            loads = Counter(response.headers["x-tidemill-backend"] for response in held)
        assert sorted(loads.values()) == [4, 8]


@pytest.mark.slow
def test_a_dead_backend_is_passed_over_then_shut_out_then_taken_back(replica, tmp_path):
    with replica() as a, replica() as b, front_of(tmp_path, a=a, b=b) as front:
        prompt = next(p for p in map(str, range(99)) if answered_by(front, p * 600) == "a") * 600
        with front.http.stream(
            "POST", TEXT, json={"prompt": prompt + " w" * 9000, "stream": True}
        ) as open_one:
            a.process.kill()
            assert "upstream" in sse_data(open_one.read().decode())[-1]["error"]["message"]
        assert {answered_by(front, prompt) for _ in range(6)} == {"b"}
        assert 2 <= front.metric("tidemill_failovers_total") < 6
        with replica(a.port):
            wait_until(lambda: answered_by(front, prompt) == "a")


def test_health_follows_the_upstream(replica, tmp_path):
    with replica() as only, front_of(tmp_path, 0.1, only=only) as front:
        only.process.kill()
        wait_until(lambda: front.status("/health") == 503)
        assert "unreachable" in front.refusal(TEXT, 503, prompt="a")["message"]


def test_llama_cpps_samplers_go_only_where_they_are_honoured():
    def sent(samplers, **sampling):
        request = GenerationRequest(["a"], SamplingParams(**sampling))
        return upstream_request(request, None, samplers=samplers)[1]

    assert sent((), typical_p=1, dry_multiplier=0, dry_base=2) == sent(())
    assert sent(["dry_multiplier"], dry_multiplier=1, dry_base=2)["dry_base"] == 2
    with pytest.raises(RequestError, match="not known to honour top_n_sigma"):
        sent(["dry_multiplier"], top_n_sigma=1)


def test_processed_logprobs_are_refused_where_the_field_would_be_dropped():
    def sent(mode, logprobs=1):
        request = GenerationRequest(["a"], SamplingParams(logprobs_mode=mode), logprobs=logprobs)
        return upstream_request(request, None)[1]

    assert sent("raw_logprobs") == sent(None)
    assert sent("processed_logprobs", None) == sent(None, None)
    with pytest.raises(RequestError, match="not known to honour logprobs_mode"):
        sent("processed_logprobs")


def test_a_window_is_translated_or_refused_where_the_upstream_has_none():
    def sent(**sampling):
        return upstream_request(GenerationRequest(["a"], SamplingParams(**sampling)), None)[1]

    assert sent(repeat_penalty=1.2, repeat_last_n=-1) == sent(repetition_penalty=1.2)
    assert sent(repeat_last_n=64) == sent()
    for sampling in ({"repeat_penalty": 1.2}, {"repeat_last_n": 9, "presence_penalty": 1}):
        with pytest.raises(RequestError, match="use repetition_penalty"):
            sent(**sampling)
