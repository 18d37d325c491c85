import weakref

import numpy as np
import pytest
import torch

from backends.contract.errors import StartupError
from scheduler.cache.kinds import PAGED
from tests.support.cuda import request
from tests.support.local import all_logprobs, generate, load
from tests.support.models import random_ids, write_random_model
from tests.support.penalties import penalised, reference_logits
from tests.support.runs import run_to_end

FAMILIES = {
    "cohere2": {"head_dim": 12, "sliding_window": 8},
    "olmo": {"pad_token_id": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    | {"num_experts_per_tok": 1, "use_mamba_kernels": False},
    "mamba": {},
    "mamba2": {"num_heads": 9, "head_dim": 16, "n_groups": 1},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_architectures_run_on_transformers(tmp_path, family):
    reference, ids = write_random_model(tmp_path, family, **FAMILIES[family]), random_ids(30)
    # In chunks, which even a recurrent model must resume between.
    with load(tmp_path, max_num_batched_tokens=13, dtype="float32") as model:
        assert not model.info.exact
        assert model.loaded.runner._can_resume_in_chunks or family in ("mamba", "jamba")
        [tokens] = generate(model, ids, max_tokens=10, temperature=0)
        scores = all_logprobs(model, ids + tokens)
    with torch.inference_mode():
        expected = reference(torch.tensor([ids + tokens])).logits[0].log_softmax(-1)
    assert tokens == expected[len(ids) - 1 : -1].argmax(-1).tolist()
    np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_a_cache_goes_when_its_sequence_ends_or_is_preempted(tmp_path, monkeypatch):
    write_random_model(tmp_path, "olmo", **FAMILIES["olmo"])
    requests = [request(random_ids(20, seed), max_tokens=30) for seed in range(3)]
    caches, most = weakref.WeakSet(), []
    with load(tmp_path) as model:
        runner = model.loaded.runner
        runner._model.register_forward_hook(lambda _, __, out: caches.add(out.past_key_values))
        execute = runner.execute

        def counted(step):
            tokens = execute(step)
            most.append((len(step), len(caches)))
            return tokens

        monkeypatch.setattr(runner, "execute", counted)
        # Room for all three prompts, and for one whole sequence.
        run_to_end(model.loaded, requests, cache_groups={PAGED: 6})
        assert {running for running, _ in most} == {1, 2, 3}
        assert all(running == kept for running, kept in most)
        assert not caches


def test_penalties_have_their_window(tmp_path):
    write_random_model(tmp_path, "olmo", **FAMILIES["olmo"])
    history = random_ids(9)
    with load(tmp_path, dtype="float32") as model:
        settings = {"temperature": 0, "repeat_penalty": 0.2, "repeat_last_n": 3}
        history += generate(model, history, max_tokens=9, frequency_penalty=1, **settings)[0]
    logits = reference_logits(tmp_path, history)
    for length in range(9, len(history)):
        recent = history[length - 3 : length]
        assert history[length] == penalised(logits[length - 1], recent, 0.2, 1).argmax()


def test_the_cpu_kind_does_not_fall_back(tmp_path):
    write_random_model(tmp_path, "cohere2", **FAMILIES["cohere2"])
    with pytest.raises(StartupError, match="architecture 'cohere2'"):
        load(tmp_path, "cpu")


@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_weights_keep_their_stored_width(tmp_path, stored):
    write_random_model(tmp_path, "olmo", dtype=stored, **FAMILIES["olmo"])
    with load(tmp_path) as model:
        assert model.info.details["dtype"] == stored
        assert {each.dtype for each in model.loaded.runner._model.parameters()} == {
            getattr(torch, stored)
        }
