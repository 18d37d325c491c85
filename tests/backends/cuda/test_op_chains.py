"""Any op takes any op's result."""

import contextlib
from functools import partial

import numpy as np
import pytest

from backends.runtime.options import LocalOptions
from tests.support import chains, meanings
from tests.support.cuda import DTYPES, INTERPRETED, distributions, running
from tests.support.models import random_ids

pytestmark = pytest.mark.gpu

IDS, MEDIA = random_ids(4 if INTERPRETED else 19, below=chains.VOCABULARY), chains.features_for([2])
DECODERS = [
    *((partial(chains.after_each_kind, kinds=chains.ALL_KINDS), kind) for kind in chains.ALL_KINDS),
    *((partial(chains.inside_experts, more=chains.ROW_KINDS), seed) for seed in range(3)),
    (chains.among_equal_scores, 0),
    *((chains.random_decoder, seed) for seed in range(3)),
]


def error_of(decoder, gpu, dtype):
    import torch

    from backends.cuda.loading import load_on_cuda

    options = LocalOptions(
        "chain", kv_cache_memory="2MiB", max_num_seqs=2, dtype=dtype, max_num_batched_tokens=32
    )
    loaded = load_on_cuda(decoder, options, gpu)
    with contextlib.closing(loaded.runner):
        got = distributions(loaded, IDS, MEDIA)
    expected = meanings.reference_logprobs(decoder, IDS, MEDIA, getattr(torch, dtype))
    return np.abs(got - expected) / (1 + np.abs(expected))


@pytest.mark.parametrize(
    ("build", "case"),
    DECODERS,
    ids=lambda each: getattr(getattr(each, "func", each), "__name__", each),
)
def test_a_chain_matches_torch(gpu, build, case):
    assert error_of(build(case), gpu, "float32").max() < 1e-4


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("kind", ["norm", "linear"])
def test_ops_take_results_of_either_type(gpu, kind, dtype):
    """What only products read has the compute type, and all else is float32."""
    error = error_of(chains.after_each_kind(kind), gpu, dtype)
    assert np.median(error) < {"float16": 0.002, "bfloat16": 0.02}[dtype]


@pytest.mark.parametrize("window", [None, 21])
def test_whole_runs_match_torch_in_steps_of_any_size(torch, window):
    decoder, media = chains.with_whole_runs(window)
    ids = random_ids(274, below=chains.VOCABULARY)
    with running(decoder, dtype="float32") as loaded:
        got = distributions(loaded, ids, media)
        in_chunks = distributions(loaded, ids, media, max_num_batched_tokens=53)
    np.testing.assert_array_equal(in_chunks, got)
    expected = meanings.reference_logprobs(decoder, ids, media, torch.float32)
    np.testing.assert_allclose(got, expected, atol=1e-4)
