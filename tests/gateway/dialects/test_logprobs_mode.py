import math

import pytest

from backends.contract.errors import StartupError
from gateway.config.loading import load_config
from tests.support.processed_logprobs import PROCESSED
from tests.support.server import ASK, CHAT, TEXT, Server

pytestmark = pytest.mark.slow

ONE_OF_TWO = {"top_k": 2, "temperature": 0.7, "seed": 1}


@pytest.fixture(scope="module")
def trainer(tiny_chat):
    flags = "--logprobs-mode", "processed_logprobs", "--max-logprobs", "128"
    with Server(tiny_chat, "--max-model-len", "256", *flags) as running:
        yield running


def check_two_are_left(logprobs):
    assert math.exp(logprobs[0]) + math.exp(logprobs[1]) == pytest.approx(1)
    assert logprobs[2:] == [-9999] * (len(logprobs) - 2)


def test_the_flags_set_the_default_and_the_limit(trainer):
    def top(**fields):
        request = {"messages": ASK, "max_tokens": 1, "logprobs": True, "top_logprobs": 128}
        [choice] = trainer.post(CHAT, **request, **ONE_OF_TWO, **fields)["choices"]
        return [each["logprob"] for each in choice["logprobs"]["content"][0]["top_logprobs"]]

    check_two_are_left(top())
    raw = top(logprobs_mode="raw_logprobs")
    assert len(raw) == 128
    assert min(raw) > -100
    assert "limits.top_logprobs" in trainer.refusal(TEXT, prompt="a", logprobs=129)["message"]


def test_the_limit_has_a_limit():
    with pytest.raises(StartupError, match="top_logprobs must be at most 128"):
        load_config({"model": "any", "top_logprobs": 129}, {})


def test_each_api_takes_the_field_and_writes_no_infinity(server):
    fields = ONE_OF_TWO | PROCESSED
    [top] = server.complete(max_tokens=1, logprobs=4, **fields)["logprobs"]["top_logprobs"]
    check_two_are_left(list(top.values()))

    params = fields | {"max_new_tokens": 1}
    asked = {"return_logprob": True, "top_logprobs_num": 4, "token_ids_logprob": [0]}
    meta = server.post("/generate", text="A tide", sampling_params=params, **asked)["meta_info"]
    check_two_are_left([entry[0] for entry in meta["output_top_logprobs"][0]])
    assert meta["output_token_ids_logprobs"][0][0][0] == -9999

    options = fields | {"num_predict": 1}
    reply = server.post("/api/chat", messages=ASK, options=options, top_logprobs=4, stream=False)
    check_two_are_left([each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]])

    asked = {"top_logprobs": 4, "include": ["message.output_text.logprobs"]}
    reply = server.post("/v1/responses", input="Hi", max_output_tokens=16, **asked, **fields)
    first = reply["output"][0]["content"][0]["logprobs"][0]
    check_two_are_left([each["logprob"] for each in first["top_logprobs"]])


def test_post_sampling_probs_has_llama_servers_shape(server):
    request = {"prompt": "A tide", "n_predict": 1, "n_probs": 4} | ONE_OF_TWO
    [logs] = server.post("/completion", **request, **PROCESSED)["completion_probabilities"]
    request["post_sampling_probs"] = True
    [token] = server.post("/completion", **request)["completion_probabilities"]
    check_two_are_left([each["logprob"] for each in logs["top_logprobs"]])
    assert token["prob"] == pytest.approx(math.exp(logs["logprob"]))
    assert [each["prob"] for each in token["top_probs"]] == pytest.approx(
        [math.exp(each["logprob"]) for each in logs["top_logprobs"][:2]]
    )
    refusal = server.refusal("/completion", **request, logprobs_mode="raw_logprobs")
    assert "disagree" in refusal["message"]
