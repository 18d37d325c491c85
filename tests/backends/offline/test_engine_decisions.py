"""`Engine.decide`, on small random models."""

import json
import math
import shutil
from dataclasses import replace
from unittest import mock

import pytest

from backends.contract.questions import Decision, parse_questions
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.contract.vectors import values_of
from backends.vision.tower import Tower
from tests.support.decisions import QUESTIONS, TICKET, largest_difference, reference_pipeline
from tests.support.families import DELTA
from tests.support.local import load, run
from tests.support.models import write_random_model
from tests.support.pictures import data_url, file_of, image_part, user
from tests.support.qwen_vl import write_qwen_vl
from tests.support.seeing import ask, noise, write_seeing_model
from tidemill import Engine, RequestError, StartupError

MANY = {f"q{number}": {"type": "noul", "instructions": f"{number}?"} for number in range(40)}
OWN_TEMPLATE = (
    "<|im_start|>{{ state.text }}<|split|>{{ question.name }} {{ question.instructions }}\r\n"
    "{% for option in question.options %}{{ question.labels[loop.index0] }}={{ option }} "
    "{{ question.descriptions[loop.index0] }}\r\n{% endfor %}[decision]:<|mark|> Thank you."
)
OWN_SETTINGS = {
    "labels": {"noul": ["no", "yes"], "choice": ["x", "y", "z"], "score": list("0123")},
    "temperature": {"noul": 0.5, "choice": 2},
    "noul_options": ["false", "true"],
}


@pytest.fixture(scope="module")
def engine(tiny_chat):
    with Engine(tiny_chat, max_model_len=2048) as opened:
        yield opened


def with_settings(tiny_chat, tmp_path, files):
    folder = shutil.copytree(tiny_chat, tmp_path / "model")
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_bytes(text.encode())
    return folder


def computed_tokens(engine):
    return engine._current().model.stats().computed_tokens


@pytest.mark.parametrize("words", range(100, 116, 5))
def test_the_input_is_computed_once_and_no_answer_depends_on_another(engine, words):
    state = f"{words}" + " sea" * words
    before = computed_tokens(engine)
    result = engine.decide(state, MANY | QUESTIONS)
    # The first prompt may find the template's first block in the cache.
    assert 0 <= result["usage"]["input_tokens"] - (computed_tokens(engine) - before) <= 16
    assert result["usage"]["input_tokens"] < words + 44 * 25
    assert engine.decide(state, QUESTIONS | MANY)["answers"] == result["answers"]


@pytest.mark.slow
def test_the_bits_are_the_same_without_a_prefix_cache(engine, tiny_chat):
    shared = engine.decide({"ticket": TICKET}, QUESTIONS)
    with Engine(tiny_chat, max_model_len=512, enable_prefix_caching=False, threads=1) as other:
        apart = other.decide({"ticket": TICKET}, QUESTIONS)
        assert computed_tokens(other) == apart["usage"]["input_tokens"]
    assert apart["answers"] == shared["answers"]
    assert apart["receipt"]["reply"] == shared["receipt"]["reply"]


def test_a_receipt_gives_the_same_answers_or_names_what_differs(engine):
    first = engine.decide(TICKET, QUESTIONS)
    assert engine.decide(TICKET, QUESTIONS, receipt=first["receipt"]) == first
    with pytest.raises(RequestError, match="what differs: prompt"):
        engine.decide("Another ticket", QUESTIONS, receipt=first["receipt"])


def test_255_options_get_labels_of_one_token_each(engine):
    options = {f"o{number}": None for number in range(255)}
    result = engine.decide("a", {"q": {"type": "choice", "criteria": options}})
    probabilities = result["answers"]["q"]["probabilities"]
    assert list(probabilities) == list(options)
    assert len(set(probabilities.values())) > 250
    assert sum(probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"state": 5}, "state must be"),
        ({"state": {"a": object()}}, "not JSON"),
        ({"questions": [QUESTIONS["spam"]]}, "map names to questions"),
        ({"images": "a.png"}, "images must list"),
    ],
)
def test_bad_arguments_are_named(engine, arguments, words):
    with pytest.raises(RequestError, match=words):
        engine.decide(**{"state": "a", "questions": QUESTIONS} | arguments)


@pytest.mark.slow
def test_a_models_own_template_and_settings_mean_what_they_do_in_transformers(
    engine, tiny_chat, tmp_path
):
    files = {"decision.json": OWN_SETTINGS, "decision_template.jinja": OWN_TEMPLATE}
    folder = with_settings(tiny_chat, tmp_path, files)
    # Without the split, its last letter and a question's name would share a token.
    state = {"text": "<|mark|>\n<|im_end|>\na b"}
    wanted = reference_pipeline(folder)({"state": state, "questions": QUESTIONS})
    with Engine(folder, max_model_len=2048) as own:
        assert largest_difference(own.decide(state, QUESTIONS)["answers"], wanted) < 0.002
        assert own._current().model.identity_parts != engine._current().model.identity_parts
        four = {"type": "choice", "criteria": dict.fromkeys("abcd")}
        with pytest.raises(RequestError, match=r"decision\.json has labels for 3"):
            own.decide(state, {"q": four})
        with pytest.raises(RequestError, match="neither pictures"):
            own.decide(state, QUESTIONS, images=["AAAA"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"decision.json": {"labels": {"noul": ["Yes", "Certainly not"]}}}, "not one token"),
        ({"decision.json": {"labels": {"noul": ["Yes", "Yes"]}}}, "not one token of its own"),
        ({"decision.json": {"adapter": "adapter"}}, "names an adapter"),
        ({"judge_config.json": {}}, "the head that its judge_config.json describes"),
        ({"decision_template.jinja": "a<|mark|>b<|mark|>"}, "several places"),
        ({"decision_template.jinja": "{{ raise_exception('Too wet') }}"}, "refused: Too wet"),
    ],
)
def test_settings_that_cannot_be_honoured_refuse_only_questions(tiny_chat, tmp_path, files, words):
    with Engine(with_settings(tiny_chat, tmp_path, files), max_model_len=512) as own:
        with pytest.raises(RequestError, match=words):
            own.decide("a", QUESTIONS)
        assert own.generate("a", {"max_new_tokens": 1})["output_ids"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"labels": ["A"]}, {"temperature": {"noul": 0}}, {"noul_options": ["true"]}]
)
def test_malformed_settings_stop_the_start(tiny_chat, tmp_path, settings):
    with pytest.raises(StartupError, match=f"decision.json, {next(iter(settings))} must be"):
        Engine(with_settings(tiny_chat, tmp_path, {"decision.json": settings}))


@pytest.mark.slow
def test_a_recurrent_model_computes_the_input_once(tmp_path, smol_tokenizer):
    write_random_model(tmp_path, "qwen3_5_text", **DELTA, vocab_size=len(smol_tokenizer))
    smol_tokenizer.save_pretrained(tmp_path)
    with Engine(tmp_path) as hybrid:
        result = hybrid.decide("sea " * 300, QUESTIONS)
        assert computed_tokens(hybrid) <= result["usage"]["input_tokens"] + 3 * 15
    wanted = reference_pipeline(tmp_path)({"state": "sea " * 300, "questions": QUESTIONS})
    assert largest_difference(result["answers"], wanted) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_picture_is_computed_once_and_read_as_in_a_chat(tmp_path, smol_tokenizer, family):
    write = write_qwen_vl if family == "qwen3_vl" else write_seeing_model
    folder = write(tmp_path, smol_tokenizer, family)
    picture = noise(0)
    questions = parse_questions({"short": MANY["q1"]} | QUESTIONS)
    request = GenerationRequest.deciding(Decision(questions, "a", [data_url(file_of(picture))]))
    chat = ask(user(image_part(picture), "a\n\nQuestion: 1?\nAnswer Yes or No."))
    labels = tuple(smol_tokenizer.convert_tokens_to_ids(["Yes", "No"]))
    chat = GenerationRequest(
        chat.prompts, SamplingParams(max_tokens=1), logprobs=0, probe_ids=labels
    )
    with (
        load(folder, skip_tokenizer_init=False) as model,
        mock.patch.object(Tower, "_run", autospec=True, side_effect=Tower._run) as tower,
    ):
        [generated] = run(model, replace(chat, cache_salt="other"))
        tiles, before = tower.call_count, model.stats().computed_tokens
        first, *_ = run(model, request)
        assert tower.call_count == 2 * tiles
        assert model.stats().computed_tokens - before == first.usage.prompt_tokens
    yes, no = (token.logprob for token in generated.tokens[0].probed)
    assert values_of(first)[0] == pytest.approx(1 / (1 + math.exp(no - yes)), abs=1e-6)
    with Engine(folder) as seeing:
        result = seeing.decide("a", {"short": MANY["q1"]}, images=[file_of(picture)])
    assert result["answers"]["short"]["noul"] == values_of(first)[0]
