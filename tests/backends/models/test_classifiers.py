"""Classifiers and reward models against transformers, through the Python API."""

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from tests.support.encoders import write_model
from tests.support.models import ENTITIES, SENTIMENT, random_ids
from tidemill import Engine, RequestError, StartupError

IDS = [random_ids(length, length) for length in (1, 17, 300)]
TEXTS = [
    "What a fine old mill!",
    "Angela Merkel gave a dull, boring and awful speech in Berlin.",
    "It is a film.",
    "",
    "Ebbe und Flut, 潮汐 🌊",
    " ".join(["Millers grind wheat."] * 60),
]
CHAT = [{"role": "user", "content": "What is a tide?"}, {"role": "assistant", "content": "Wet."}]
SLOW = {"marks": pytest.mark.slow}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_as_transformers(folder, model, activate):
    with Engine(folder, skip_tokenizer_init=True, max_num_seqs=4) as engine:
        together = engine.classify(IDS)
        logits = engine.classify(IDS, use_activation=False)
        assert [engine.classify([ids])[0] for ids in IDS] == together
        assert engine.classify(IDS[::-1] * 5)[-3:] == together[::-1]
    for ids, result, raw in zip(IDS, together, logits, strict=True):
        wanted = model(torch.tensor([ids])).logits[0]
        np.testing.assert_allclose(raw["probs"], wanted, atol=0.005)
        np.testing.assert_allclose(result["probs"], activate(wanted), atol=0.002)
        assert result["receipt"]["prompt"] == raw["receipt"]["prompt"]
        best = np.atleast_2d(raw["probs"]).argmax(1)
        assert (result.get("labels") or [result["label"]]) == [f"LABEL_{each}" for each in best]


@pytest.mark.parametrize(
    ("family", "settings", "activate"),
    [
        ("distilbert", {}, lambda logits: logits.softmax(-1)),
        pytest.param("bert", {"problem_type": "multi_label_classification"}, torch.sigmoid, **SLOW),
        pytest.param("bert", {"num_labels": 1}, torch.sigmoid, **SLOW),
        pytest.param("distilbert", {"num_labels": 1}, torch.sigmoid, **SLOW),
        pytest.param("roberta", {"problem_type": "regression"}, lambda logits: logits, **SLOW),
        pytest.param("mpnet", {}, lambda logits: logits.softmax(-1), **SLOW),
        pytest.param("nomic_bert", {}, lambda logits: logits.softmax(-1), **SLOW),
        pytest.param("modernbert", {}, lambda logits: logits.softmax(-1), **SLOW),
        pytest.param("qwen3", {}, lambda logits: logits.softmax(-1), **SLOW),
    ],
)
def test_random_classifiers_match_and_keep_their_bits(tmp_path, family, settings, activate):
    settings = {"num_labels": 5} | settings
    model = write_model(tmp_path, AutoModelForSequenceClassification, family, **settings)
    assert_as_transformers(tmp_path, model, activate)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "qwen3"])
def test_random_classifiers_of_tokens_match_and_keep_their_bits(tmp_path, family):
    model = write_model(tmp_path, AutoModelForTokenClassification, family, num_labels=5)
    assert_as_transformers(tmp_path, model, lambda logits: logits.softmax(-1))


@pytest.mark.slow
@pytest.mark.parametrize("knows_any_role", [False, True])
def test_a_reward_model_scores_a_conversation(tmp_path, smol_tokenizer, knows_any_role):
    settings = {"num_labels": 1, "vocab_size": len(smol_tokenizer)}
    model = write_model(tmp_path, AutoModelForSequenceClassification, "llama", **settings)
    smol_tokenizer.save_pretrained(tmp_path)
    if not knows_any_role:
        check = "{{ raise_exception('No such role') if messages[0].role == 'query' else '' }}"
        (tmp_path / "chat_template.jinja").write_text(check + smol_tokenizer.chat_template)
    ids = smol_tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    with Engine(tmp_path) as engine:
        reward = engine.classify(CHAT, use_activation=False)
        assert reward["probs"] == pytest.approx(model(ids).logits[0].tolist(), abs=0.003)
        assert engine.classify([CHAT, "a"], use_activation=False)[0] == reward
        if knows_any_role:
            assert len(engine.rerank("a", ["b"])) == 1
        else:
            with pytest.raises(RequestError, match="cannot rerank"):
                engine.rerank("a", ["b"])


@pytest.mark.slow
def test_a_head_is_never_dropped_unasked(tmp_path):
    write_model(tmp_path, AutoModelForQuestionAnswering, "distilbert")
    with pytest.raises(StartupError, match="head of DistilBertForQuestionAnswering"):
        Engine(tmp_path, skip_tokenizer_init=True)
    with pytest.raises(StartupError, match="not ForTokenClassification"):
        Engine(tmp_path, skip_tokenizer_init=True, task="token_classify")
    with Engine(tmp_path, skip_tokenizer_init=True, task="embed") as engine:
        assert engine.embed(IDS).shape == (3, 72)
        with pytest.raises(RequestError, match="cannot classify texts"):
            engine.classify(IDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "second"),
    [
        (SENTIMENT, AutoModelForSequenceClassification, {"NEGATIVE"}),
        (ENTITIES, AutoModelForTokenClassification, {"O", "B-PER", "I-PER", "B-LOC"}),
    ],
)
def test_real_classifiers_match(name, kind, second):
    tokenizer, model = AutoTokenizer.from_pretrained(name), kind.from_pretrained(name)
    with Engine(name) as engine:
        results = engine.classify(TEXTS)
        assert engine.classify(TEXTS[1]) == results[1]
        assert engine.classify([]) == []
        assert engine.classify("sea " * 600, truncate=True)["truncated"]
        with pytest.raises(RequestError, match="index 1 of 2"):
            engine.classify(["a", "sea " * 600])
        with pytest.raises(RequestError, match="cannot make embeddings"):
            engine.embed("a")
    differences = []
    for text, result in zip(TEXTS, results, strict=True):
        encoded = tokenizer(text, return_tensors="pt")
        wanted = model(**encoded).logits[0].softmax(-1).numpy()
        differences.append(np.abs(result["probs"] - wanted).max())
        assert result.get("tokens", encoded.tokens()) == encoded.tokens()
    print(name, max(differences))
    assert max(differences) < 0.001
    assert set(results[1].get("labels") or [results[1]["label"]]) == second
