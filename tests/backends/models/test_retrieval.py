"""Embeddings and scores against transformers, through the Python API."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from backends.local.description import describe_files
from backends.runtime.files import find_files
from backends.runtime.options import LocalOptions
from tests.support.encoders import describe, write_model
from tests.support.models import (
    EMBEDDER,
    RERANKER,
    random_ids,
    rewrite,
    write_random_model,
)
from tidemill import Engine, RequestError, StartupError

QUERY = "Why does the sea rise?"
TEXTS = ["The moon pulls.", "Ebbe und Flut, 潮汐 🌊", "", " ".join(["Millers grind wheat."] * 30)]
IDS = [random_ids(length, length) for length in (1, 2, 17, 100, 300)]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}{% endfor %}<|im_end|>"


def scores_of(engine, documents, query=QUERY, **options):
    results = engine.rerank(query, documents, **options)
    assert results == sorted(results, key=lambda each: -each["relevance_score"])
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("family", "settings", "pooling", "pool"),
    [
        ("bert", {}, {"pooling_mode_mean_tokens": True}, lambda rows: rows.mean(0)),
        ("bert", {"hidden_act": "gelu_new"}, {"pooling_mode": "cls"}, lambda rows: rows[0]),
        (
            "xlm-roberta",
            {"type_vocab_size": 1},
            {"pooling_mode_cls_token": True},
            lambda rows: rows[0],
        ),
        (
            "qwen3",
            {},
            {"pooling_mode_lasttoken": True, "include_prompt": True},
            lambda rows: rows[-1],
        ),
        ("qwen3", {}, {"pooling_mode": "mean"}, lambda rows: rows.mean(0)),
        ("nomic_bert", {}, {"pooling_mode": "mean"}, lambda rows: rows.mean(0)),
        ("gemma3_text", {}, {"pooling_mode": "max"}, lambda rows: rows.amax(0)),
        (
            "modernbert",
            {},
            {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_cls_token": True},
            lambda rows: torch.cat([rows[0], rows.sum(0) / len(rows) ** 0.5]),
        ),
        (
            "mpnet",
            {},
            {"pooling_mode": "weightedmean"},
            lambda rows: torch.tensor(np.average(rows, 0, range(1, len(rows) + 1))),
        ),
    ],
)
def test_random_embedders_match_and_keep_their_bits(tmp_path, family, settings, pooling, pool):
    model = write_model(tmp_path, AutoModel, family, **settings)
    describe(tmp_path, Pooling=pooling)
    wanted = [pool(model(torch.tensor([ids])).last_hidden_state[0]) for ids in IDS]
    with Engine(tmp_path, skip_tokenizer_init=True) as engine:
        together = engine.embed(IDS)
        np.testing.assert_array_equal([engine.embed([ids])[0] for ids in IDS], together)
        np.testing.assert_array_equal(engine.embed([np.array(ids) for ids in IDS]), together)
        assert engine.embed([]).shape == (0, together.shape[1])
    np.testing.assert_allclose(together, torch.stack(wanted), atol=0.003)
    options = LocalOptions(str(tmp_path), skip_tokenizer_init=True)
    assert describe_files(options, find_files(options)).dimensions == len(wanted[0])
    rows = 7 if "pooling_mode_lasttoken" in pooling else 512
    with Engine(
        tmp_path, skip_tokenizer_init=True, threads=3, max_num_batched_tokens=rows
    ) as engine:
        np.testing.assert_array_equal(engine.embed(IDS[::-1] * 9)[-5:], together[::-1])


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert"])
def test_random_cross_encoders_match(tmp_path, family):
    tokenizer = AutoTokenizer.from_pretrained(
        RERANKER if family == "bert" else "FacebookAI/roberta-base"
    )
    settings = {
        "vocab_size": len(tokenizer),
        "num_labels": 1,
        "type_vocab_size": 1 + (family == "bert"),
    }
    model = write_model(tmp_path, AutoModelForSequenceClassification, family, **settings)
    tokenizer.save_pretrained(tmp_path)
    pairs = tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    with Engine(tmp_path) as engine:
        np.testing.assert_allclose(
            scores_of(engine, TEXTS), model(**pairs).logits[:, 0].sigmoid(), atol=3e-4
        )
        assert engine.rerank(QUERY, np.array(TEXTS)) == engine.rerank(QUERY, TEXTS)
        assert engine.rerank(QUERY, []) == []
        best, *others = engine.rerank(QUERY, TEXTS)
        [alone] = engine.rerank(QUERY, [TEXTS[best["index"]]])
        assert alone["receipt"] == best["receipt"] != others[0]["receipt"]


@pytest.mark.parametrize(
    "scaling",
    [
        {"rotary_scaling_factor": 2},
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1000.0, "factor": 2.0}},
    ],
)
def test_nomic_stops_where_its_rope_would_be_scaled(tmp_path, scaling):
    model = write_model(tmp_path, AutoModel, "nomic_bert")
    rewrite(tmp_path, lambda _: {}, max_trained_positions=100, **scaling)
    wanted = model(torch.tensor([IDS[3]])).last_hidden_state[0].mean(0)
    with Engine(tmp_path, skip_tokenizer_init=True) as engine:
        np.testing.assert_allclose(engine.embed([IDS[3]])[0], wanted, atol=0.003)
        with pytest.raises(RequestError, match="100"):
            engine.embed([IDS[4]])


def test_real_models_match():
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDER)
    model = AutoModel.from_pretrained(EMBEDDER)
    means = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in TEXTS]
    with Engine(EMBEDDER) as engine:
        np.testing.assert_allclose(
            engine.embed(TEXTS), [each / each.norm() for each in means], atol=2e-4
        )
        assert engine.embed("a").shape == (384,)
        with pytest.raises(RequestError, match="cannot generate text"):
            engine.generate("a")
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    pairs = tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    with Engine(RERANKER) as engine:
        np.testing.assert_allclose(scores_of(engine, TEXTS), model(**pairs).logits[:, 0], atol=0.01)


@pytest.fixture
def qwen(tmp_path, smol_tokenizer):
    model = write_random_model(tmp_path, "qwen3", vocab_size=len(smol_tokenizer), head_dim=12)
    smol_tokenizer.save_pretrained(tmp_path)
    return model


def test_a_language_model_embeds_with_its_own_prompts(tmp_path, qwen, smol_tokenizer):
    prompts = {"prompts": {"query": "Find: ", "document": ""}}
    describe(tmp_path, prompts, Pooling={"pooling_mode": "lasttoken"}, Normalize={})
    last = qwen.model(**smol_tokenizer(f"Find: {QUERY}", return_tensors="pt"))[0][0, -1]
    with Engine(tmp_path) as engine:
        np.testing.assert_allclose(
            engine.embed(QUERY, input_type="query"), last / last.norm(), atol=3e-4
        )
        np.testing.assert_array_equal(
            engine.embed(QUERY, input_type="document"), engine.embed(QUERY)
        )
        with pytest.raises(RequestError, match="no prompt for that input_type"):
            engine.embed(QUERY, input_type="poem")
    with Engine(tmp_path, task="generate") as engine:
        assert engine.generate(QUERY, {"max_new_tokens": 1})["output_ids"]


@pytest.mark.parametrize("has_files", [True, False])
def test_a_language_model_reranks_by_yes_against_no(tmp_path, qwen, smol_tokenizer, has_files):
    yes, no = smol_tokenizer.convert_tokens_to_ids(["yes", "no"])
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Be fair.\n<Query>: {}\n<Document>: {}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE if has_files else "{{ bos_token }}")
    if has_files:
        describe(tmp_path, LogitScore={"true_token_id": yes, "false_token_id": no})
        prompt = (
            "<|im_start|>system: Be fair.<|im_start|>query: {}<|im_start|>document: {}<|im_end|>"
        )
    given = (smol_tokenizer(prompt.format(QUERY, text), return_tensors="pt") for text in TEXTS)
    wanted = [qwen(**each).logits[0, -1, [no, yes]].softmax(0)[1] for each in given]
    with Engine(tmp_path, task="auto" if has_files else "rerank") as engine:
        np.testing.assert_allclose(
            scores_of(engine, TEXTS, instruction="Be fair."), wanted, atol=3e-4
        )
        with pytest.raises(RequestError, match="index 1 of 2"):
            engine.rerank(QUERY, ["a", "sea " * 600])
        assert len(engine.rerank(QUERY, ["a", "sea " * 600], truncate=True, top_n=1)) == 1


@pytest.mark.parametrize(
    ("modules", "options", "words"),
    [
        ({"Pooling": {"pooling_mode": "median"}}, {}, "pooling median"),
        ({"Pooling": {}, "Dense": {}}, {}, "2_Dense/config.json must give out_features"),
        ({"Pooling": {}, "Dense": {"out_features": 8}}, {}, "2_Dense"),
        ({"Normalize": {}, "Pooling": {}}, {}, "in the order"),
        ({}, {"task": "generate"}, "only embed, rerank or classify"),
        ({}, {"task": "rerank"}, "classifier"),
        ({}, {"tensor_parallel_size": 2}, "one process"),
    ],
)
def test_what_cannot_be_honoured_stops_the_start(tmp_path, modules, options, words):
    write_model(tmp_path, AutoModel, "bert")
    describe(tmp_path, **modules)
    with pytest.raises(StartupError, match=words):
        Engine(tmp_path, skip_tokenizer_init=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("include_prompt", [True, False])
def test_modules_mean_what_they_do_in_sentence_transformers(tmp_path, include_prompt):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    write_model(tmp_path / "base", AutoModel, "bert", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path / "base")
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    layers = [
        modules.Transformer(str(tmp_path / "base")),
        modules.Pooling(72, modes, include_prompt=include_prompt),
        modules.Dense(72 * len(modes), 40),
        modules.Dense(40, 20, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    reference = SentenceTransformer(modules=layers, prompts={"query": "Find the answer: "})
    reference.save(str(tmp_path / "model"), create_model_card=False)
    with Engine(tmp_path / "model") as engine:
        for name in (None, "query"):
            wanted = reference.encode(TEXTS[:2] + TEXTS[3:], prompt_name=name)
            got = engine.embed(TEXTS[:2] + TEXTS[3:], input_type=name)
            np.testing.assert_allclose(got, wanted, atol=0.001)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "revision", "limit"),
    [
        (EMBEDDER, None, 0.001),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", None, 0.001),
        ("intfloat/e5-small-v2", "ffb93f3bd4047442299a41ebb6fa998a38507c52", 0.001),
        # Its vectors are not normalised, and about 19 long.
        ("FacebookAI/xlm-roberta-base", "e73636d4f797dec63c3081bb6ed5c7b0bb3f2089", 0.005),
        ("sentence-transformers/all-mpnet-base-v2", None, 0.001),
        (RERANKER, None, 0.01),
    ],
)
def test_against_sentence_transformers(name, revision, limit):
    import sentence_transformers

    texts = [*TEXTS, "  Прилив и отлив\n", "The sea rises. " * 200]
    with Engine(name, revision=revision) as engine:
        if name == RERANKER:
            wanted = sentence_transformers.CrossEncoder(name, revision=revision).predict(
                [(QUERY, each) for each in texts]
            )
            difference = np.abs(scores_of(engine, texts, truncate=True) - wanted).max()
        else:
            reference = sentence_transformers.SentenceTransformer(name, revision=revision)
            wanted = reference.encode(texts)
            difference = np.abs(engine.embed(texts, truncate=True) - wanted).max()
    print(name, difference)
    assert difference < limit
