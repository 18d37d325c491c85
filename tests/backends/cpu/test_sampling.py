import shutil

import numpy as np
import pytest

from backends.contract.errors import GenerationError, RequestError
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from tests.support.local import all_logprobs, generate, load, run
from tests.support.marks import slow
from tests.support.models import random_ids
from tests.support.penalties import penalised, reference_logits

PROMPT = random_ids(12)


@pytest.fixture(scope="module")
def model(tiny):
    with load(tiny, max_waiting=8000) as loaded:
        yield loaded


def expected_distribution(logprobs, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logprobs)[: top_k or None]
    weights = np.exp((logprobs[order] - logprobs.max()) / temperature)
    before = (np.cumsum(weights) - weights) / weights.sum()
    result = np.zeros_like(logprobs)
    result[order] = weights * (before < top_p) * (weights >= min_p)
    return result / result.sum()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        *slow({"temperature": 0.4}, {"top_k": 5}, {"top_k": 100, "temperature": 2}),
        *slow({"top_p": 0.3}, {"min_p": 0.3}),
        {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    ],
)
def test_draws_follow_the_truncated_distribution(model, settings):
    draws = 6000
    expected = expected_distribution(all_logprobs(model, PROMPT)[-1], **settings)
    tokens = np.ravel(generate(model, PROMPT, draws, max_tokens=1, seed=1, **settings))
    counts, kept = np.bincount(tokens, minlength=len(expected)), expected > 0
    assert not counts[~kept].any()
    assert counts[expected * draws > 15].all()
    chi_square = ((counts - draws * expected)[kept] ** 2 / (draws * expected[kept])).sum()
    assert chi_square < kept.sum() + 5 * np.sqrt(2 * kept.sum())


@pytest.mark.parametrize(
    "settings", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}]
)
def test_the_extremes_are_greedy(model, settings):
    greedy = generate(model, PROMPT, max_tokens=12, temperature=0)
    assert generate(model, PROMPT, max_tokens=12, **settings) == greedy


def test_a_seed_repeats_and_choices_differ(model):
    first, again, other = (generate(model, PROMPT, 2, max_tokens=12, seed=s) for s in (5, 5, 6))
    assert first == again != other
    assert first[0] != first[1]
    assert generate(model, PROMPT, max_tokens=12) != generate(model, PROMPT, max_tokens=12)


@pytest.mark.parametrize(("frequency", "presence"), [(0.3, 0), (0, 1.5), (-0.4, 0.7)])
def test_frequency_and_presence_count_generated_tokens_only(model, frequency, presence):
    penalties = {"frequency_penalty": frequency, "presence_penalty": presence}
    [tokens] = generate(model, PROMPT, max_tokens=60, temperature=0, **penalties)
    for index, row in enumerate(all_logprobs(model, PROMPT + tokens)[len(PROMPT) - 1 : -1]):
        counts = np.bincount(np.array(tokens[:index], int), minlength=len(row))
        assert tokens[index] == np.argmax(row - frequency * counts - presence * (counts > 0))


def test_repetition_penalty_matches_transformers(tiny, model):
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    settings = {"repetition_penalty": 1.4}
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=30, **settings)
    [tokens] = generate(model, PROMPT, max_tokens=30, temperature=0, **settings)
    assert PROMPT + tokens == expected[0].tolist()


@pytest.mark.parametrize(("last_n", "window"), [(None, 64), (1, 1), (7, 7), (0, 0), (-1, 999)])
def test_penalties_count_the_last_tokens_as_in_llama_cpp(tiny, model, last_n, window):
    penalties = {"repeat_penalty": 1.5, "frequency_penalty": 0.1, "presence_penalty": -0.3}
    prompt = random_ids(70)
    settings = {"max_tokens": 80, "temperature": 0, "repeat_last_n": last_n}
    [tokens] = generate(model, prompt, **settings, **penalties)
    history = prompt + tokens
    for length, logits in enumerate(
        reference_logits(tiny, history)[len(prompt) - 1 : -1], len(prompt)
    ):
        recent = history[max(0, length - window) : length]
        assert history[length] == penalised(logits, recent, **penalties).argmax()


@pytest.mark.parametrize(
    ("asked", "defaults", "penalty", "window"),
    [
        ({}, {"repetition_penalty": 1.1}, 1.1, None),
        ({}, {"repeat_penalty": 1.1}, 1.1, 64),
        ({"repetition_penalty": 1.2}, {"repeat_penalty": 1.1, "repeat_last_n": 9}, 1.2, None),
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.1}, 1.2, 64),
        ({"repeat_penalty": 1.2}, {"repeat_last_n": 9}, 1.2, 9),
        ({"repeat_last_n": 5}, {"repetition_penalty": 1.1}, 1.1, 5),
    ],
)
def test_each_name_of_the_penalty_keeps_its_meaning(asked, defaults, penalty, window):
    params = SamplingParams(**asked).with_defaults(SamplingParams(**defaults))
    assert (params.repetition, params.penalty_window) == (penalty, window)


def test_bias_steers_the_choice_but_not_the_reported_logprob(model):
    params = SamplingParams(max_tokens=1, logit_bias={7: 100})
    [choice] = run(model, GenerationRequest([PROMPT], params, logprobs=0))
    [token] = choice.tokens
    assert (token.id, token.logprob) == (7, all_logprobs(model, PROMPT)[-1][7])


def test_min_tokens_holds_a_stop_token_back(model):
    settings = {"logit_bias": {7: 100}, "stop_token_ids": (7,), "max_tokens": 20}
    [tokens] = generate(model, PROMPT, min_tokens=4, **settings)
    assert (len(tokens), tokens.index(7)) == (5, 4)


def test_banning_every_token_is_an_error_for_that_request_alone(model):
    with pytest.raises(GenerationError, match="no token could be chosen"):
        generate(model, PROMPT, min_tokens=1, max_tokens=2, stop_token_ids=tuple(range(333)))
    assert len(generate(model, PROMPT, max_tokens=3)[0]) == 3


def test_defaults_come_from_the_request_then_the_operator_then_the_model(tiny, tmp_path, model):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 3}')
    common = {"max_tokens": 20, "seed": 1}
    with load(tmp_path, sampling={"top_k": 9}) as tuned:
        assert generate(tuned, PROMPT, **common) == generate(
            model, PROMPT, temperature=0.5, top_k=9, **common
        )
        assert generate(tuned, PROMPT, top_k=-1, **common) == generate(
            model, PROMPT, temperature=0.5, **common
        )


def test_the_cap_bounds_every_reply(tiny):
    with load(tiny, max_tokens_cap=5) as capped:
        assert len(generate(capped, PROMPT)[0]) == 5
        assert len(generate(capped, PROMPT, max_tokens=6)[0]) == 5
    with (
        load(tiny, max_tokens_cap=5, clamp_max_tokens=False) as strict,
        pytest.raises(RequestError, match="max_tokens_cap allows at most 5"),
    ):
        generate(strict, PROMPT, max_tokens=6)
