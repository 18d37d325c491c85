"""Keys, the store, failures and upstreams, which hold for every API."""

import json

import anthropic
import pytest

from tests.support.dialects import by_chat, ignored, named_events
from tests.support.models import SMOL
from tests.support.server import ASK, CHAT, TEXT, Server

RESPONSES, MESSAGES, OLLAMA = "/v1/responses", "/v1/messages", "/api/chat"
CONFIG = """
[server]
api_key = ["a", "b"]
response_total_bytes = 30000

[limits]
messages = 6

[[backends]]
kind = "parrot"
model = "polly"
"""


def config_with(state_dir):
    return CONFIG.replace("[server]", f'[server]\nstate_dir = "{state_dir}"')


@pytest.fixture(scope="module")
def polly(in_process, tmp_path_factory):
    with in_process(config_with(tmp_path_factory.mktemp("state"))) as running:
        yield running.asking("polly", "a")


def saying(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 9}


def lines(response):
    return [json.loads(line) for line in response.text.splitlines()]


def test_each_api_asks_for_a_key_in_its_own_words(polly):
    nobody = polly.asking("polly")
    assert nobody.refusal(MESSAGES, 401, **saying("a"))["type"] == "authentication_error"
    assert nobody.refusal(RESPONSES, 401, input="a")["code"] == "invalid_api_key"
    assert "Bearer KEY" in nobody.refusal(OLLAMA, 401, **saying("a"))
    assert "Bearer KEY" in nobody.send("/v2/rerank").json()["message"]
    for headers in ({"x-api-key": "a"}, {"x-api-key": "none", "authorization": "Bearer b"}):
        assert nobody.post(MESSAGES, headers, **saying("tide"))["content"][0]["text"] == "tide "


def test_a_failure_in_a_stream_has_each_apis_shape(polly):
    *before, last = named_events(polly.send(RESPONSES, input="a crash", stream=True))
    assert (last["type"], last["sequence_number"]) == ("response.failed", len(before))
    assert last["response"]["error"]["code"] == "server_error"
    last = named_events(polly.send(MESSAGES, **saying("a crash"), stream=True))[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")
    assert list(lines(polly.send(OLLAMA, **saying("a crash")))[-1]) == ["error"]


def test_anthropics_client_lists_the_models_with_its_own_header(polly):
    with anthropic.Anthropic(base_url=polly.url, api_key="a", max_retries=0) as client:
        [model] = client.models.list()
        assert client.models.retrieve("polly") == model
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).display_name == "polly"
    assert polly.http.get("/v1/models", headers={"x-api-key": "c"}).status_code == 401


def test_arguments_arrive_as_written_and_half_a_call_is_not_run(polly):
    _, call = polly.post(MESSAGES, **saying("I ring"))["content"]
    assert call["input"] == {"times": 10**20}
    _, made, last = lines(polly.send(OLLAMA, **saying("I ring")))
    assert made["message"]["tool_calls"][0]["function"]["arguments"] == {"times": 10**20}
    assert last["done_reason"] == "stop"
    for stream in (True, False):
        cut = lines(polly.send(OLLAMA, **saying("I ring..."), stream=stream))
        assert ("tool_calls" in str(cut), cut[-1]["done_reason"]) == (False, "length")
    assert polly.post(RESPONSES, input="ring...")["output"][0]["status"] == "incomplete"


def test_a_stored_response_is_its_keys_alone(polly):
    made, other = polly.post(RESPONSES, input="tide"), polly.asking("polly", "b")
    reference = {"type": "item_reference", "id": made["output"][0]["id"]}
    for method in ("GET", "DELETE"):
        path = f"{RESPONSES}/{made['id']}"
        assert other.http.request(method, path, headers=other.headers).status_code == 404
    other.refusal(RESPONSES, 404, input="a", previous_response_id=made["id"])
    other.refusal(RESPONSES, 404, input=[reference])
    assert polly.post(RESPONSES, input=[reference])["output"][0]["content"][0]["text"] == "tide "


def test_a_chain_is_held_to_the_limits(polly):
    name = None
    for _ in range(3):
        name = polly.post(RESPONSES, input="tide", previous_response_id=name)["id"]
    assert "limit of 6" in polly.refusal(RESPONSES, input="a", previous_response_id=name)["message"]


def test_a_response_too_large_to_keep_says_so_and_pushes_none_out(polly):
    def is_kept(response):
        return polly.http.get(f"{RESPONSES}/{response['id']}", headers=polly.headers).is_success

    small, large = polly.post(RESPONSES, input="tide"), polly.send(RESPONSES, input="a" * 20000)
    assert (ignored(large), is_kept(large.json()), is_kept(small)) == ({"store"}, False, True)
    assert large.json()["store"] is False
    events = named_events(polly.send(RESPONSES, input="a" * 20000, stream=True))
    assert events[-1]["response"]["store"] is False


def test_stored_responses_outlive_a_restart(in_process, tmp_path):
    with in_process(config_with(tmp_path)) as first:
        client = first.asking("polly", "a")
        kept, deleted = (client.post(RESPONSES, input=text) for text in ("ebb", "flood"))
        client.http.delete(f"{RESPONSES}/{deleted['id']}", headers=client.headers)
        client.post(RESPONSES, input="a secret", store=False)
    files = [each for each in tmp_path.rglob("*") if each.is_file()]
    assert b"secret" not in b"".join(each.read_bytes() for each in files)
    with in_process(config_with(tmp_path)) as second:
        client = second.asking("polly", "a")
        assert client.http.get(f"{RESPONSES}/{kept['id']}", headers=client.headers).json() == kept
        client.refusal(RESPONSES, 404, previous_response_id=deleted["id"])


@pytest.fixture(scope="module")
def front(server, retriever, tmp_path_factory):
    upstreams = {SMOL: server.url} | {name: retriever(name).url for name in ("embed", "rerank")}
    (config := tmp_path_factory.mktemp("front") / "c.toml").write_text(
        "".join(
            f'[[backends]]\nkind = "upstream"\nurl = "{url}"\nmodel = "{name}"\n'
            for name, url in upstreams.items()
        )
    )
    with Server("--config", config) as running:
        yield running


def test_an_upstream_answers_every_api_with_a_ceiling(server, front):
    text, length = by_chat(server, ASK, stop="ferry", max_tokens=None)
    request = {"temperature": 0, "stop": ["ferry"]}
    message = front.post(MESSAGES, messages=ASK, max_tokens=32000, **request)
    assert (message["content"][0]["text"], message["stop_sequence"]) == (text, "ferry")
    assert front.post(f"{MESSAGES}/count_tokens", messages=ASK) == {"input_tokens": length}
    response = front.post(RESPONSES, input=ASK, max_output_tokens=32000, **request)
    assert response["output"][0]["content"][0]["text"] == text
    assert (response["temperature"], response["top_p"]) == (0, 1)
    assert front.post(f"{RESPONSES}/input_tokens", input=ASK)["input_tokens"] == length
    options = request | {"num_predict": 32000}
    assert (
        front.post(OLLAMA, messages=ASK, options=options, stream=False)["message"]["content"]
        == text
    )
    assert "prompt is too long" in front.refusal(MESSAGES, **saying("sea " * 9000))["message"]


def test_max_tokens_is_a_ceiling_where_the_upstream_refuses_it(variants, in_process):
    upstream = variants("unclamped")
    upstream.post(TEXT, prompt="a", max_tokens=1)
    config = f'[[backends]]\nkind = "upstream"\nmodel = "unclamped"\nurl = "{upstream.url}"\n'
    limit = {"max_tokens": 32000, "ignore_eos": True}
    with in_process(config) as front:
        assert front.post(CHAT, messages=ASK, **limit)["usage"]["total_tokens"] == 64
        assert front.post(TEXT, prompt="a", **limit)["usage"]["total_tokens"] == 64


def test_an_upstream_embeds_and_reranks_with_the_same_bits(retriever, front):
    texts = [f"Tide {number}" for number in range(130)] + ["sea " * 600]
    for path, name, key, body in [
        ("/v1/embeddings", "embed", "data", {"input": texts, "truncate": True, "dimensions": 9}),
        ("/api/embed", "embed", "embeddings", {"input": texts}),
        ("/v1/rerank", "rerank", "results", {"query": "tide", "documents": texts}),
    ]:
        direct, forwarded = retriever(name).post(path, **body), front.post(path, model=name, **body)
        assert (forwarded[key], forwarded["truncated"]) == (direct[key], [130])
        assert forwarded.get("usage") == direct.get("usage")
    assert "256 tokens" in front.refusal("/v1/embeddings", model="embed", input=texts)["message"]
