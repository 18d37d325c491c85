"""Any op takes any op's result, alone and on ranks."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

from backends.cpu.kernels.isa import supported_isas
from backends.cpu.loading import load_on_cpu
from backends.runtime.group import ALONE, Group
from backends.runtime.options import LocalOptions
from backends.runtime.sharding import shard
from tests.support import chains, meanings
from tests.support.cuda import distributions
from tests.support.models import random_ids

IDS, MEDIA = random_ids(19, below=chains.VOCABULARY), chains.features_for([2, 3, 12])
# Two steps, and a head that runs several times in each.
OPTIONS = LocalOptions(
    "chain", kv_cache_memory="2MiB", max_num_batched_tokens=11, logits_chunk_size=4
)
DECODERS = [
    *((partial(chains.after_each_kind, kinds=chains.ALL_KINDS), kind) for kind in chains.ALL_KINDS),
    *((partial(chains.inside_experts, more=chains.ROW_KINDS), seed) for seed in range(10)),
    (chains.among_equal_scores, 0),
    *((chains.random_decoder, seed) for seed in range(10)),
]
MORE_DECODERS = [
    pytest.param(chains.random_decoder, seed, marks=pytest.mark.slow) for seed in range(10, 40)
]


@dataclass(frozen=True)
class ThreadGroup(Group):
    """Rank processes build their model from files, so chains run on threads."""

    parts: dict | None = None
    barrier: threading.Barrier | None = None

    def sum(self, partial):
        self.parts[self.rank] = partial.clone()
        self.barrier.wait()
        partial.copy_(self.parts[0] + self.parts[1])
        self.barrier.wait()
        return partial


def logprobs(decoder, group=ALONE, options=OPTIONS):
    loaded = load_on_cpu(decoder, options, group)
    with contextlib.closing(loaded.runner):
        return distributions(loaded, IDS, MEDIA)


def assert_right(got, decoder):
    expected = meanings.reference_logprobs(decoder, IDS, MEDIA, "int16")
    # A key that lies between two integers may be rounded the other way.
    np.testing.assert_allclose(got, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("build", "case"), [*DECODERS, *MORE_DECODERS])
def test_a_chain_matches_torch(build, case):
    decoder = build(case)
    assert_right(logprobs(decoder), decoder)


@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa.name for isa in supported_isas()])
def test_every_instruction_set_takes_the_first_of_equal_scores(isa):
    decoder = chains.among_equal_scores(0)
    assert_right(logprobs(decoder, options=replace(OPTIONS, instruction_set=isa)), decoder)


@pytest.mark.parametrize(("build", "case"), DECODERS)
def test_a_chain_on_two_ranks_matches_torch(build, case):
    decoder, shared = build(case), ({}, threading.Barrier(2, timeout=120))
    shares = [shard(decoder, rank, 2) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        got, _ = pool.map(logprobs, shares, [ThreadGroup(rank, 2, *shared) for rank in range(2)])
    assert_right(got, decoder)


@pytest.mark.parametrize("window", [None, 21])
def test_whole_runs_match_torch_in_steps_of_any_size(window):
    decoder, media = chains.with_whole_runs(window)
    ids = random_ids(274, below=chains.VOCABULARY)
    loaded = load_on_cpu(decoder, LocalOptions("chain", kv_cache_memory="2MiB"))
    with contextlib.closing(loaded.runner):
        got = distributions(loaded, ids, media)
        in_chunks = distributions(loaded, ids, media, max_num_batched_tokens=53)
    np.testing.assert_array_equal(in_chunks, got)
    expected = meanings.reference_logprobs(decoder, ids, media, "int16")
    np.testing.assert_allclose(got, expected, atol=2e-3)
