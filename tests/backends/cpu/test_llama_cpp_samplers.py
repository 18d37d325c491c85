"""DRY, XTC, typical-p and top-n-sigma."""

import ctypes
from array import array
from pathlib import Path

import numpy as np
import pytest

from backends.contract.errors import RequestError
from backends.contract.sampling import SamplingParams
from backends.cpu.kernels.sampling import _uniform
from backends.runtime.dry import DryPenalty
from backends.runtime.sequence_context import noise_key
from tests.support.gguf_parts import llama_cpp
from tests.support.llama_cpp_samplers import SETTINGS, drawn_token, dry_penalties, kept_tokens
from tests.support.local import all_logprobs, generate, load
from tests.support.models import random_ids

PROMPT = random_ids(12)
WORDS = [b"a", b"b", b"c", b"d:", b"<", b"end>", b"e"]


@pytest.fixture(scope="module")
def model(tiny):
    with load(tiny) as loaded:
        yield loaded


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_filters_come_before_the_temperature(model, settings):
    logits = all_logprobs(model, PROMPT)[-1].astype(np.float64)
    logits[3] -= 100
    drawn = generate(model, PROMPT, 60, max_tokens=1, seed=1, logit_bias={3: -100}, **settings)
    noises = [_uniform(noise_key(1, choice), len(PROMPT)) for choice in range(60)]
    assert drawn == [[drawn_token(logits, noise, **settings)] for noise in noises]


def test_xtc_acts_as_often_as_it_is_asked_to(model):
    settings = {"top_k": 2, "temperature": 0, "xtc_threshold": 0.01, "max_tokens": 1, "seed": 1}
    best, second = np.argsort(-all_logprobs(model, PROMPT)[-1])[:2]
    drawn = np.ravel(generate(model, PROMPT, 400, xtc_probability=0.25, **settings))
    assert set(drawn) == {best, second}
    assert 75 < (drawn == second).sum() < 125


def test_samplers_that_are_off_change_nothing(model):
    usual = {"max_tokens": 30, "seed": 1, "temperature": 0.6, "top_p": 0.8}
    off = {"typical_p": 1, "top_n_sigma": -1, "xtc_probability": 1, "xtc_threshold": 0.6}
    off |= {"dry_multiplier": 1, "dry_penalty_last_n": 0}
    assert generate(model, PROMPT, **usual, **off) == generate(model, PROMPT, **usual)


def test_dry_ends_a_loop(model):
    settings = {"max_tokens": 40, "temperature": 0, "logit_bias": {5: 12, 6: 12}}
    dry = {"dry_multiplier": 0.8, "dry_sequence_breakers": ()}
    [tokens] = generate(model, PROMPT, **settings, **dry)
    assert [tokens] != generate(model, PROMPT, **settings)
    history = PROMPT + tokens
    for length, row in enumerate(all_logprobs(model, history)[len(PROMPT) - 1 : -1], len(PROMPT)):
        row[[5, 6]] += 12
        assert history[length] == np.argmax(row - dry_penalties(history[:length], len(row), 0.8))


def penalties_of(history, **settings):
    dry = DryPenalty(SamplingParams(dry_multiplier=0.5, **settings), WORDS.__getitem__)
    # What follows the length is a draft, and must not count.
    tokens, biases = dry.biases(array("i", [*history, 0, 1]), len(history))
    return dict(zip(tokens.tolist(), (-biases).tolist(), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_dry_finds_the_longest_repetition_before_each_token(seed):
    rng = np.random.default_rng(seed)
    history = rng.integers(0, rng.integers(1, 4), rng.integers(1, 60)).tolist()
    allowed, window = rng.integers(1, 4).item(), rng.integers(1, 70).item()
    found = penalties_of(history, dry_allowed_length=allowed, dry_penalty_last_n=window)
    expected = dry_penalties(history[-window:], 3, 0.5, allowed=allowed)
    assert [found.get(token, 0) for token in range(3)] == pytest.approx(expected, rel=1e-6)


def test_no_repetition_reaches_across_a_breaker_and_none_is_penalised():
    assert penalties_of([0, 3, 1, 2, 6, 0, 3, 1, 2]) == {6: 0.5}
    assert penalties_of([0, 1, 3, 0, 1]) == {}
    history = [4, 5, 0, 1, 6, 4, 5, 0, 1]
    assert penalties_of(history, dry_base=2) == {6: 2}
    assert penalties_of(history, dry_base=2, dry_sequence_breakers=("<end>",)) == {6: 0.5}


def test_a_long_repetition_has_a_finite_penalty():
    assert penalties_of([0] * 5000, dry_base=1.5) == {0: pytest.approx(0.5 * 1.5**62)}
    assert penalties_of([0] * 5000, dry_base=100) == {0: pytest.approx(1e30)}


def test_breakers_need_a_tokenizer():
    with pytest.raises(RequestError, match="need a tokenizer"):
        DryPenalty(SamplingParams(dry_multiplier=1), None)


class Candidates(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


def through_llama_cpp(logits, samplers, history=()):
    """Return the logits that these samplers of llama.cpp's library leave, by token."""
    path = Path(llama_cpp("llama-server")).parents[1] / "lib/libllama.so"
    if not path.exists():
        pytest.skip(f"there is no {path}")
    library = ctypes.CDLL(path)
    rows = np.zeros(len(logits), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    rows["id"], rows["logit"] = np.arange(len(logits)), logits
    candidates = Candidates(rows.ctypes.data, len(rows), -1, False)
    for name, *arguments in samplers:
        create = getattr(library, f"llama_sampler_init_{name}")
        create.restype = ctypes.c_void_p
        in_c = [ctypes.c_float(x) if type(x) is float else ctypes.c_int64(x) for x in arguments]
        sampler = ctypes.c_void_p(create(*in_c))
        for token in history:
            library.llama_sampler_accept(sampler, token)
        library.llama_sampler_apply(sampler, ctypes.byref(candidates))
        library.llama_sampler_free(sampler)
    left = rows[(candidates.data - rows.ctypes.data) // rows.itemsize :][: candidates.size]
    return {token: logit for token, logit, _ in left.tolist() if logit > -np.inf}


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_rules_of_the_filters_are_llama_cpps(settings):
    logits = np.random.default_rng(0).normal(0, 2, 500).astype(np.float32)
    off = {"top_n_sigma": -1, "typical_p": 1, "top_p": 1, "min_p": 0, "xtc_probability": 0}
    given = {name: float(x) for name, x in (off | {"xtc_threshold": 0.1} | settings).items()}
    chain = [
        ("top_n_sigma", given["top_n_sigma"]),
        ("top_k", settings.get("top_k", 0)),
        ("typical", given["typical_p"], 0),
        ("top_p", given["top_p"], 0),
        ("min_p", given["min_p"], 0),
        ("xtc", given["xtc_probability"], given["xtc_threshold"], 0, 1),
    ]
    assert through_llama_cpp(logits, chain).keys() == set(kept_tokens(logits, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_the_rules_of_dry_are_llama_cpps(seed):
    history = np.random.default_rng(seed).integers(0, 3, 80).tolist()
    logits = through_llama_cpp(np.zeros(3), [("dry", 0, 999, 0.5, 1.75, 2, -1, 0, 0)], history)
    assert [-logits[token] for token in range(3)] == pytest.approx(dry_penalties(history, 3, 0.5))
