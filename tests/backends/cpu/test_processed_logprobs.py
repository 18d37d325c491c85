from dataclasses import replace

import numpy as np
import pytest

from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from tests.support.local import all_logprobs, load, run
from tests.support.models import random_ids
from tests.support.processed_logprobs import FILTERS, PROCESSED, processed_logprobs
from tidemill import Engine, RequestError, StartupError

PROMPT = random_ids(12)
EVERY_TOKEN = tuple(range(333))


@pytest.fixture(scope="module")
def model(tiny):
    with load(tiny) as loaded:
        yield loaded


def asking(prompt=PROMPT, **sampling):
    params = SamplingParams(**{"max_tokens": 1, "seed": 1} | sampling)
    return GenerationRequest([prompt], params, logprobs=128, probe_ids=EVERY_TOKEN)


def distribution(token):
    return np.array([each.logprob for each in token.probed])


def test_they_are_those_of_the_draw_under_every_filter(model):
    for bias in ({}, {3: 1.5, 4: -2}):
        logits = all_logprobs(model, PROMPT)[-1]
        logits[list(bias)] += list(bias.values())
        for filters in FILTERS:
            raw = asking(logit_bias=bias, **filters)
            [drawn], [token] = (
                choice.tokens
                for choice in run(model, raw, asking(logit_bias=bias, **filters, **PROCESSED))
            )
            expected = processed_logprobs(logits, **filters)
            got = distribution(token)
            np.testing.assert_allclose(got, expected, 1e-5, 1e-4, err_msg=str(filters))
            best = np.argsort(-expected, kind="stable").tolist()
            assert [(each.id, each.logprob) for each in token.top] == [
                (i, got[i]) for i in best[:128]
            ]
            assert (token.id, token.logprob) == (drawn.id, got[drawn.id])
            assert token.rank == 1 + best.index(token.id)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", "transformers"])
def test_penalties_and_bans_count_and_the_prompt_stays_raw(tiny, kind):
    settings = {"max_tokens": 12, "min_tokens": 12, "stop_token_ids": (7,), "frequency_penalty": 1}
    request = asking(temperature=0.7, top_k=9, **settings, **PROCESSED)
    with load(tiny, kind, dtype="float32") as model:
        [choice] = run(model, replace(request, prompt_logprobs=0))
        ids = [token.id for token in choice.tokens]
        raw = all_logprobs(model, PROMPT + ids)
    for token, row in zip(choice.prompt.tokens[1:], raw, strict=False):
        np.testing.assert_allclose(distribution(token), row, atol=1e-5)
    for index, token in enumerate(choice.tokens):
        logits = raw[len(PROMPT) - 1 + index] - np.bincount(np.array(ids[:index], int), None, 333)
        logits[7] = -np.inf
        expected = processed_logprobs(logits, temperature=0.7, top_k=9)
        np.testing.assert_allclose(distribution(token), expected, atol=1e-4)


@pytest.mark.slow
def test_the_bits_depend_on_no_draft_no_load_and_no_earlier_run(tiny, model):
    bias = {5: 12, 6: 10}
    request = asking(max_tokens=200, temperature=0.7, top_p=0.99, logit_bias=bias, **PROCESSED)
    with load(tiny, speculation=False, threads=1) as plain:
        [wanted] = run(plain, request)
    with load(tiny, draft_model=str(tiny)) as drafting:
        assert run(drafting, request)[0].tokens == wanted.tokens
        assert drafting.stats().accepted_tokens
    others = [asking(max_tokens=50, **filters) for filters in FILTERS]
    assert run(model, *others, request)[-1].tokens == wanted.tokens
    known = [token.id for token in wanted.tokens[:20]]
    assert run(model, request.resumed(None, [known]))[0].tokens == wanted.tokens


@pytest.mark.slow
def test_an_engine_has_a_default_that_a_request_overrides(tiny_chat):
    def top(engine, **params):
        params |= {"regex": "[01]", "max_new_tokens": 1}
        result = engine.generate("Bit:", params, return_logprob=True, top_logprobs_num=128)
        return np.array([entry[0] for entry in result["meta_info"]["output_top_logprobs"][0]])

    with Engine(tiny_chat, kv_cache_memory="16MiB", max_model_len=64, **PROCESSED) as engine:
        masked = top(engine)
        assert np.exp(masked[:2]).sum() == pytest.approx(1)
        assert masked[2:].tolist() == [-np.inf] * 126
        assert np.isfinite(top(engine, logprobs_mode="raw_logprobs")).all()
        with pytest.raises(RequestError, match="from 0 to 128"):
            engine.generate("Bit:", return_logprob=True, top_logprobs_num=129)
        with pytest.raises(RequestError, match="logits are not returned"):
            top(engine, logprobs_mode="raw_logits")
    with pytest.raises(StartupError, match="one of raw_logprobs, processed_logprobs"):
        Engine(tiny_chat, logprobs_mode="processed_logits")


@pytest.mark.slow
def test_a_real_model_matches_transformers_at_its_temperature(smol, smol_reference, smol_tokenizer):
    import torch

    prompt = smol_tokenizer("The tide comes in twice a day, because").input_ids
    params = {"temperature": 0.7, "max_new_tokens": 64, "ignore_eos": True, "seed": 1, "n": 4}
    with Engine(smol, kv_cache_memory="64MiB", max_model_len=256, **PROCESSED) as engine:
        results = engine.generate(None, params, prompt, return_logprob=True)
    for result in results:
        ids = result["output_ids"]
        with torch.no_grad():
            logits = smol_reference(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        expected = torch.log_softmax(logits / 0.7, -1)[range(len(ids)), ids].numpy()
        got = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
        assert np.abs(got - expected).mean() < 0.001
