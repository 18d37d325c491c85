"""Encoders in Triton, against what their ops mean."""

from contextlib import closing

import numpy as np
import pytest

from tests.support import chains, meanings
from tests.support.cuda import DTYPES, INTERPRETED
from tests.support.towers import SMALL_TOWERS, random_tower

pytestmark = pytest.mark.gpu


def errors_of(encoder, rows, gpu, dtype):
    import torch

    from backends.cuda.encoder import CudaEncoder

    inputs = chains.random_inputs(encoder, rows)
    with closing(CudaEncoder(encoder, gpu, dtype)) as runner:
        got = runner.run(inputs, lambda: None)
    expected = meanings.reference_outputs(encoder, inputs, getattr(torch, dtype))
    assert list(got) == list(expected)
    errors = [abs(got[name] - values) / (1 + abs(values)) for name, values in expected.items()]
    return np.concatenate(errors, axis=None)


@pytest.mark.parametrize("kind", ["full_attention", "linear", "experts"])
def test_every_op_takes_every_result(gpu, kind):
    encoder = chains.encoder_after_each_kind(kind)
    assert errors_of(encoder, 6 if INTERPRETED else 210, gpu, "float32").max() < 1e-4


# `make test` interprets only these.
QUICK_TOWERS = ("idefics3", "qwen3_vl", "qwen2_5_vl")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", QUICK_TOWERS)
def test_a_vision_tower(gpu, family, dtype):
    # More than one tile of queries, and a last tile of keys that is not full.
    errors = errors_of(random_tower(family, SMALL_TOWERS[family]), 72, gpu, dtype)
    assert errors.max() < {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.15}[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", [each for each in SMALL_TOWERS if each not in QUICK_TOWERS])
def test_a_further_tower(gpu, family, dtype):
    test_a_vision_tower(gpu, family, dtype)
