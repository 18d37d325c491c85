"""POST /classify, /v1/score and /pooling"""

import base64

import numpy as np
import pytest
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from tests.support.encoders import write_model
from tests.support.models import RERANKER
from tests.support.server import ASK

CLASSIFY, SCORE, POOLING = "/classify", "/v1/score", "/pooling"
LABELS = {0: "ebb", 1: "flood", 2: "slack"}
TEXTS = ["The sea falls.", "A mill"]


@pytest.fixture(scope="module")
def heads(in_process, smol, tmp_path_factory):
    """A server with the random models "pairs", "texts" and "tokens".

    It names `smol` so as not to count among the tests that need no kernel and no download.
    """
    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    config = ""
    for name, kind, labels in [
        ("pairs", AutoModelForSequenceClassification, {0: "fit"}),
        ("texts", AutoModelForSequenceClassification, LABELS),
        ("tokens", AutoModelForTokenClassification, LABELS),
    ]:
        folder = tmp_path_factory.mktemp(name)
        write_model(folder, kind, "bert", vocab_size=len(tokenizer), id2label=labels)
        tokenizer.save_pretrained(folder)
        config += f'[[backends]]\nmodel = "{folder}"\nserved_model_name = "{name}"\n'
    with in_process(config) as running:
        yield running


def test_classify_has_vllms_shape_and_prefers_a_classifier(heads):
    reply = heads.post(CLASSIFY, input=TEXTS)
    assert (reply["model"], reply["object"]) == ("texts", "list")
    assert reply["usage"] == {"prompt_tokens": 10, "total_tokens": 10, "completion_tokens": 0}
    logits = heads.post(CLASSIFY, input=TEXTS, use_activation=False)["data"]
    for index, (item, raw) in enumerate(zip(reply["data"], logits, strict=True)):
        weights = np.exp(raw["probs"])
        assert item == {
            "index": index,
            "label": LABELS[weights.argmax()],
            "probs": pytest.approx(weights / weights.sum(), abs=1e-6),
            "num_classes": 3,
        }
    assert heads.post(CLASSIFY, input=["a", "sea " * 600], truncate=True)["truncated"] == [1]
    assert heads.client.models.retrieve("texts").tasks == ["classify"]


def test_pooling_gives_what_each_model_makes(heads, retriever):
    [classified] = heads.post(CLASSIFY, input="A mill")["data"]
    [pooled] = heads.post(POOLING, model="texts", input="A mill")["data"]
    assert (pooled["object"], pooled["data"]) == ("pooling", classified["probs"])

    [tokens] = heads.post(POOLING, task="token_classify", input="A mill")["data"]
    assert tokens["tokens"] == ["[CLS]", "a", "mill", "[SEP]"]
    assert tokens["labels"] == [LABELS[best] for best in np.argmax(tokens["data"], axis=1)]
    [packed] = heads.post(POOLING, model="tokens", input="A mill", encoding_format="base64")["data"]
    assert base64.b64decode(packed["data"]) == np.array(tokens["data"], "<f4").tobytes()

    embedder = retriever("embed")
    [embedded] = embedder.post("/v1/embeddings", input="A mill", dimensions=5)["data"]
    for task in (None, "embed"):
        [pooled] = embedder.post(POOLING, input="A mill", dimensions=5, task=task)["data"]
        assert pooled["data"] == embedded["embedding"]
    assert embedder.refusal(POOLING, input="a", use_activation=False)["param"] == "use_activation"


def test_scores_are_a_rerankers_in_the_order_of_the_pairs(heads):
    def scores(**body):
        return [item["score"] for item in heads.post(SCORE, **body)["data"]]

    ranked = heads.post("/v1/rerank", query="Why?", documents=TEXTS)["results"]
    wanted = [each["relevance_score"] for each in sorted(ranked, key=lambda each: each["index"])]
    assert scores(queries="Why?", documents=TEXTS) == wanted
    other = scores(data_1="How?", data_2=TEXTS[0])
    assert scores(text_1=["How?", "Why?"], text_2=TEXTS) == [*other, wanted[1]]
    assert other != wanted[:1]
    logits = np.array(scores(queries="Why?", items=TEXTS, use_activation=False))
    assert 1 / (1 + np.exp(-logits)) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CLASSIFY, {"input": TEXTS}),
        (POOLING, {"input": TEXTS}),
        (SCORE, {"queries": "a", "documents": TEXTS}),
    ],
)
def test_a_reply_has_a_receipt_that_repeats_it(heads, path, body):
    first = heads.post(path, **body)
    assert heads.post(path, **body, receipt=first["receipt"])["data"] == first["data"]
    heads.refusal(path, 409, **body, receipt=first["receipt"], use_activation=False)


def test_a_router_gives_the_same_bits(heads, in_process):
    config = "".join(
        f'[[backends]]\nkind = "upstream"\nmodel = "{name}"\nurl = "{heads.url}"\n'
        for name in ("pairs", "texts", "tokens")
    )
    many = [f"Tide {number}" for number in range(130)]
    with in_process(config) as router:
        for path, body in [
            (CLASSIFY, {"model": "texts", "input": [*TEXTS, "sea " * 600], "truncate": True}),
            (SCORE, {"model": "pairs", "queries": many, "documents": many[::-1]}),
            (POOLING, {"model": "tokens", "input": TEXTS, "use_activation": False}),
        ]:
            direct, forwarded = heads.post(path, **body), router.post(path, **body)
            for key in ("data", "usage", "truncated"):
                assert forwarded.get(key) == direct.get(key)
            assert forwarded.get("receipt") == (None if path == SCORE else direct["receipt"])


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CLASSIFY, {}, "either input or messages"),
        (CLASSIFY, {"input": []}, "must not be empty"),
        (CLASSIFY, {"input": [[10**6]]}, "ids go from 0 to"),
        (CLASSIFY, {"input": "sea " * 600}, "set truncate"),
        (CLASSIFY, {"messages": ASK}, "a classifier with a chat template"),
        (CLASSIFY, {"input": "a", "add_special_tokens": False}, "add_special_tokens"),
        (CLASSIFY, {"input": "a", "softmax": True, "use_activation": False}, "disagree"),
        (CLASSIFY, {"input": "a", "model": "tokens"}, "cannot classify texts; use"),
        (POOLING, {"input": "a", "dimensions": 2}, "dimensions is for embeddings"),
        (POOLING, {"input": "a", "task": "token_embed"}, "'token_classify'"),
        (SCORE, {"queries": ["a", "b"], "documents": ["c"] * 3}, "one for each of the 3"),
        (SCORE, {"queries": "a", "documents": "b", "model": "texts"}, "score pairs of texts; use"),
        ("/v1/embeddings", {"input": "a", "model": "tokens"}, "cannot make embeddings"),
    ],
)
def test_refusals(heads, path, body, words):
    assert words in heads.refusal(path, **body)["message"]
