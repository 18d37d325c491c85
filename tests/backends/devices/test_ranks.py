"""Real rank processes over gloo."""

import importlib

import numpy as np
import psutil
import pytest

from backends.contract.errors import StartupError
from tests.support.cuda import distributions, request
from tests.support.families import FAMILIES
from tests.support.local import load
from tests.support.models import random_ids, reference_logprobs, write_random_model
from tests.support.runs import run_to_end

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 12}
DENSE = "llama", HEADS | {"attention_bias": True, "mlp_bias": True, "intermediate_size": 101}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
SPARSE = "qwen3_moe", HEADS | EXPERTS | {"mlp_only_layers": [0]}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# Sinks are cut with their heads, recurrent layers stay whole, and shared keys stay with their rank.
STATEFUL = (
    "gpt-oss",
    "qwen3.5 moe",
    "gemma4 with an embedding for each layer and shared keys",
)


@pytest.mark.parametrize(
    ("family", "settings", "size"),
    [
        *[slow(*DENSE, 4), (*SPARSE, 2), slow(*DENSE, 2), slow(*SPARSE, 4)],
        *(slow(*FAMILIES[name], 2) for name in STATEFUL),
    ],
)
def test_ranks_match_transformers_and_keep_their_bits(tmp_path, family, settings, size):
    reference, ids = write_random_model(tmp_path, family, **settings), random_ids(90)
    only_odd = np.full(11, 0xAAAAAAAA, np.uint32).view(np.int32)

    def own():
        context = {"logprobs": 3, "allowed_tokens": lambda _: only_odd}
        return request(ids, 7, context=context, max_tokens=8, presence_penalty=1)

    # Rounded activations would hide a small fault in the sharding.
    with load(tmp_path, device="cpu", tensor_parallel_size=size, dtype="float32") as model:
        loaded = model.loaded
        got = distributions(loaded, ids, max_num_batched_tokens=50)
        [alone] = run_to_end(loaded, [own()])
        others = [request(random_ids(9 * n, n), n, max_tokens=3 * n) for n in (1, 2, 3)]
        *_, crowded = run_to_end(loaded, [*others, own()], max_num_batched_tokens=23)
        assert model.info.fingerprint.endswith(f"-tp{size}")
        ranks = [psutil.Process(pid) for pid in model.info.details["rank_pids"]]
    np.testing.assert_allclose(got, reference_logprobs(reference, ids), atol=0.002)
    assert alone.tokens == crowded.tokens
    assert [token.id % 2 for token in alone.tokens] == [1] * 8
    assert [rank.is_running() for rank in ranks] == [False] * size


@pytest.mark.slow
@pytest.mark.triton
def test_the_cuda_runner_shares_layers_too(tmp_path, monkeypatch):
    import torch

    family, settings = SPARSE
    reference, ids = write_random_model(tmp_path, family, **settings), random_ids(6)
    # For the ranks alone: this process must keep Triton's compiler.
    importlib.import_module("triton.language")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with load(tmp_path, device="cuda", tensor_parallel_size=2, kv_cache_memory="1MiB") as model:
        got = distributions(model.loaded, ids)
        assert model.info.details["device"] == "cuda"
    expected = reference(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.slow
def test_a_rank_that_cannot_start_is_named_and_none_is_left(tiny):
    before = psutil.Process().children()
    with pytest.raises(StartupError, match=r"rank \d: kv_cache_memory is"):
        load(tiny, device="cpu", tensor_parallel_size=2, kv_cache_memory="900TiB")
    assert psutil.Process().children() == before
