"""The routes that llama.cpp's server has beside OpenAI's."""

import json
import re

import numpy as np
import pytest

from backends.contract.request import SourceFile
from backends.text.infill import Infill
from tests.support.models import QUICK
from tests.support.server import ASK, CHAT, STORY
from tests.support.templates import Model

SEEDED = {"prompt": STORY, "n_predict": 12, "seed": 5, "temperature": 0.9}


def test_a_completion_is_that_of_openais_route(quick):
    expected = quick.complete(**SEEDED, logprobs=2, return_token_ids=True)
    reply = quick.post("/completion", **SEEDED, n_probs=2, return_tokens=True, cache_prompt=True)
    assert (reply["content"], reply["tokens"]) == (expected["text"], expected["token_ids"])
    scored = reply["completion_probabilities"]
    assert [token["logprob"] for token in scored] == expected["logprobs"]["token_logprobs"]
    assert {len(token["top_logprobs"]) for token in scored} == {2}
    assert (reply["stop_type"], reply["stopped_limit"], reply["truncated"]) == (
        "limit",
        True,
        False,
    )
    assert reply["timings"]["predicted_n"] == reply["tokens_predicted"] == 12
    assert reply["tokens_evaluated"] == len(expected["prompt_token_ids"])


def test_a_stream_ends_with_its_stop_and_no_done(quick):
    whole = quick.post("/completion", **SEEDED)["content"]
    word = whole.split()[5]
    text = quick.send("/completions", **SEEDED, stream=True, stop=[word]).text
    *pieces, last = map(json.loads, re.findall(r"^data: (.*)$", text, re.MULTILINE))
    assert "".join(piece["content"] for piece in pieces) == whole.partition(word)[0]
    assert not any(piece["stop"] for piece in pieces)
    assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", word)


def test_several_prompts_chosen_fields_and_biases(quick):
    fields = ["index", "timings/predicted_n", "none"]
    replies = quick.post("/completion", prompt=["a", [7]], n_predict=2, response_fields=fields)
    assert replies == [{"index": index, "timings/predicted_n": 2} for index in (0, 1)]
    first = quick.post("/completion", **SEEDED, return_tokens=True)["tokens"][0]
    banned = quick.post("/completion", **SEEDED, return_tokens=True, logit_bias=[[first, False]])
    assert first not in banned["tokens"]


def test_a_full_context_is_called_truncated(variants):
    reply = variants("unclamped").post("/completion", prompt=STORY, n_predict=-1)
    assert (reply["truncated"], reply["tokens_evaluated"] + reply["tokens_predicted"]) == (True, 64)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [1, "a"]},
        {"samplers": ["top_k"]},
        {"n_indent": 4},
        {"logprobs_mode": "raw_logits"},
        {"input_suffix": "a"},
        {"logit_bias": [["Hello", 1]]},
        {"n_probs": 21},
    ],
)
def test_what_cannot_be_honoured_is_refused(quick, fields):
    assert [quick.refusal("/completion", **SEEDED | fields)["param"]] == list(fields)


def test_slots_and_time_limits_are_reported(quick):
    response = quick.send("/completion", **SEEDED, id_slot=2, n_keep=0, t_max_predict_ms=500)
    assert response.headers["x-tidemill-ignored"].replace(" ", "") == "id_slot,t_max_predict_ms"


@pytest.mark.parametrize("suffix", ["): pass", ""])
def test_infill_also_fills_the_end_of_a_file(thinker, suffix):
    brief = {"n_predict": 8, "seed": 1}
    filled = thinker.post("/infill", input_prefix="def ", prompt="f(", input_suffix=suffix, **brief)
    written = f"<fim_prefix>def f(<fim_suffix>{suffix}<fim_middle>"
    assert filled["content"] == thinker.post("/completion", prompt=written, **brief)["content"]


@pytest.mark.parametrize(
    ("markers", "before"),
    [
        ([], "\n\n--- snippet ---\n\n<|file_sep|>"),
        (
            ["<|repo_name|>", "<|file_sep|>"],
            "<|repo_name|>myproject\n<|file_sep|>a.py\n<|file_sep|><|file_sep|>filename\n",
        ),
    ],
)
def test_other_files_come_first_and_stay_text(markers, before):
    gap = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    tokenizer = Model("", gap + markers).tokenizer
    others = [SourceFile("a.py", "<|file_sep|>")]
    ids = Infill.of(tokenizer).encode("", "", others, add_special_tokens=False)
    assert tokenizer.decode(ids) == before + "".join(gap)
    assert ids.count(tokenizer.fast.token_to_id("<|file_sep|>")) == len(markers)


def test_tokenizing_and_templates(quick):
    ids = quick.post("/tokenize", prompt="tide á")["tokens"]
    pieces = quick.post("/tokenize", content="tide á", with_pieces=True)["tokens"]
    assert [token["id"] for token in pieces] == ids
    assert [token["piece"] for token in pieces[-3:]] == [" ", [0xC3], [0xA1]]
    assert quick.post("/detokenize", tokens=ids)["content"] == "tide á"
    prompt = quick.post("/apply-template", messages=ASK)["prompt"]
    assert prompt == f"<|im_start|>user\n{ASK[0]['content']}<|im_end|>\n<|im_start|>assistant\n"


def test_properties(variants):
    properties = variants("tuned").http.get("/props", params={"model": "tuned"}).json()
    settings = properties["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["temperature"]) == (8192, 0.25)
    assert (properties["total_slots"], properties["eos_token"]) == (128, "<|im_end|>")
    assert "<|im_start|>" in properties["chat_template"]


def test_openais_routes_need_no_v1(quick):
    chat = {"messages": ASK, "max_tokens": 5, "seed": 1}
    assert quick.post("/chat/completions", **chat)["choices"] == quick.post(CHAT, **chat)["choices"]
    assert quick.post("/responses", input="Hello", max_output_tokens=16)["object"] == "response"
    assert quick.http.get("/models").json()["data"][0]["id"] == QUICK
    assert quick.http.get("/v1/health").json()["status"] == "ok"


def test_embedding_and_reranking(retriever):
    texts = ["A tide mill", "A windmill"]
    expected = retriever("embed").post("/v1/embeddings", input=texts)["data"]
    native = retriever("embed").post("/embedding", content=texts)
    assert [item["index"] for item in native] == [0, 1]
    vectors = [item["embedding"][0] for item in native]
    assert np.allclose(vectors, [item["embedding"] for item in expected])
    reranker = retriever("rerank")
    ranked = reranker.post("/v1/rerank", query="sea", documents=texts)["results"]
    assert reranker.post("/rerank", query="sea", documents=texts)["results"] == ranked
