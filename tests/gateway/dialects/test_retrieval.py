"""Embedding and reranking over HTTP, with real models."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import pytest
from transformers import AutoTokenizer

from tests.support.dialects import ignored
from tests.support.models import EMBEDDER
from tests.support.server import ASK, CHAT, Server, wait_until

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
QUESTION = "Why does the sea rise and fall?"
PASSAGES = [
    "Millers grind wheat into flour.",
    "The moon's gravity causes the tides.",
    "Herons eat fish.",
]
LONG = "sea " * 600


@pytest.fixture(scope="module")
def embedder(retriever):
    return retriever("embed")


@pytest.fixture(scope="module")
def reranker(retriever):
    return retriever("rerank")


def vectors(server, texts, **fields):
    return np.array(
        [each["embedding"] for each in server.post(EMBED, input=texts, **fields)["data"]],
        np.float32,
    )


def test_every_client_and_encoding_gets_the_same_bits(embedder):
    wanted = vectors(embedder, PASSAGES)
    np.testing.assert_allclose(np.linalg.norm(wanted, axis=1), 1, atol=1e-6)
    assert (wanted @ vectors(embedder, QUESTION)[0]).argmax() == 1
    reply = embedder.client.embeddings.create(model="embed", input=PASSAGES)
    with ollama.Client(embedder.url) as client:
        older = [client.embeddings("embed", each).embedding for each in PASSAGES]
        for got in (
            [each.embedding for each in reply.data],
            client.embed("embed", PASSAGES).embeddings,
            older,
        ):
            np.testing.assert_array_equal(np.float32(got), wanted)
        assert client.show("embed").capabilities == ["embedding"]
        assert client.embed("embed", []).embeddings == []
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDER)
    assert reply.usage.total_tokens == sum(map(len, tokenizer(PASSAGES)["input_ids"]))


def test_the_bits_depend_on_no_batch_and_a_long_list_needs_few_places(embedder):
    [alone] = vectors(embedder, QUESTION)

    def in_a_crowd(size):
        crowd = [" ".join(PASSAGES * (1 + at % 5)) for at in range(size)]
        return vectors(embedder, [*crowd, QUESTION, *crowd[:9]])[size]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(in_a_crowd, [1, 7, 30, 150])), [alone] * 4)


def test_a_client_that_leaves_stops_the_work_and_is_no_burden(embedder):
    def computed():
        return embedder.metric("tidemill_computed_tokens_total", model_name="embed")

    before = computed()
    with embedder.open_socket(EMBED, input=["sea " * 200] * 4000):
        wait_until(lambda: computed() > before)
        assert len(vectors(embedder, QUESTION)) == 1
    embedder.wait_until_idle()
    assert computed() - before < 200 * 2000


def test_dimensions_keep_the_first_values_at_length_one(embedder):
    [whole], [short] = vectors(embedder, QUESTION), vectors(embedder, QUESTION, dimensions=10)
    np.testing.assert_allclose(short, whole[:10] / np.linalg.norm(whole[:10]), atol=1e-6)
    assert embedder.refusal(EMBED, input="a", dimensions=385)["param"] == "dimensions"


@pytest.mark.parametrize("ids", [[101, 2712, 102], [[101, 2712, 102]]])
def test_ids_are_refused_with_langchains_setting(embedder, ids):
    assert "check_embedding_ctx_length=False" in embedder.refusal(EMBED, input=ids)["message"]


@pytest.mark.slow
def test_a_backend_can_take_its_own_ids(embedder):
    sea = [101, 2712, 102]
    with Server(EMBEDDER, "--embed-token-ids") as own:
        np.testing.assert_array_equal(vectors(own, [sea, sea]), vectors(embedder, ["sea", "SEA"]))
        np.testing.assert_array_equal(vectors(own, sea), vectors(embedder, "sea"))
        assert "ids go from 0" in own.refusal(EMBED, input=[[100257]])["message"]


@pytest.mark.parametrize(
    "fields", [{"normalize": False}, {"use_activation": False}, {"prompt_name": "query"}]
)
def test_what_would_change_the_vector_is_refused(embedder, fields):
    assert embedder.refusal(EMBED, input="a", **fields)["param"] in fields


def test_a_control_tokens_name_stays_text(embedder):
    typed = embedder.post(EMBED, input="[SEP]")["usage"]["prompt_tokens"]
    assert typed == embedder.post(EMBED, input="[ sep ]")["usage"]["prompt_tokens"]


def test_long_text_is_refused_or_said_to_be_cut(embedder):
    error = embedder.refusal(EMBED, input=["a", LONG])
    assert (error["code"], "index 1" in error["message"]) == ("context_length_exceeded", True)
    assert embedder.post(EMBED, input=["a", LONG], truncate=True)["truncated"] == [1]
    np.testing.assert_array_equal(
        vectors(embedder, LONG, truncate=True), vectors(embedder, "sea " * 254)
    )
    np.testing.assert_array_equal(
        vectors(embedder, LONG, truncate_prompt_tokens=2), vectors(embedder, "sea sea")
    )
    assert embedder.post("/api/embed", input=LONG)["truncated"] == [0]
    assert "256 tokens" in embedder.refusal("/api/embed", input=LONG, truncate=False)


@pytest.mark.parametrize("given", [[], [[]], ["a", 5], ["a"] * 4097])
def test_bad_input_is_named(embedder, given):
    assert embedder.refusal(EMBED, input=given)["param"] == "input"


def test_a_prompt_that_the_model_lacks_is_reported(embedder):
    assert ignored(embedder.send(EMBED, input="a", input_type="query")) == {"input_type"}


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank"])
def test_the_answer_is_ranked_first(reranker, path):
    documents = [PASSAGES[0], {"text": PASSAGES[1], "page": 4}, PASSAGES[2]]
    request = {"query": QUESTION, "documents": documents}
    best, second = reranker.post(path, **request, top_n=2, return_documents=True)["results"]
    assert (best["index"], best["document"]) == (1, documents[1])
    assert best["relevance_score"] > second["relevance_score"]
    [alone] = reranker.post(path, query=QUESTION, documents=PASSAGES[1:2])["results"]
    assert alone == {"index": 0, "relevance_score": best["relevance_score"]}


def test_documents_are_cut_by_default_and_a_query_never(reranker):
    request = {"query": QUESTION, "documents": ["a", LONG]}
    assert reranker.post(RERANK, **request)["truncated"] == [1]
    assert reranker.post(RERANK, **request, max_tokens_per_doc=1)["usage"]["total_tokens"] == 24
    for fields, param in [
        ({"truncate": False}, "documents"),
        ({"query": LONG}, "query"),
        ({"documents": [{"image": "a.png"}]}, "documents"),
        ({"instruction": "Be kind."}, "instruction"),
    ]:
        assert reranker.refusal(RERANK, **request | fields)["param"] == param


def test_the_wrong_model_gets_the_name_of_one_that_fits(retriever, server):
    assert retriever("embed").refusal(CHAT, messages=ASK)["message"].endswith("use chat")
    assert retriever("chat").refusal(EMBED, input="a")["message"].endswith("use embed")
    assert (
        retriever("embed")
        .refusal(RERANK, query="a", documents=["b"])["message"]
        .endswith("use rerank")
    )
    assert "all-MiniLM-L6-v2" in server.refusal(EMBED, input="a")["message"]
    assert retriever(None).post(EMBED, input="a")["model"] == "embed"
