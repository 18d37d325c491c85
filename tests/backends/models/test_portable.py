"""Our own elementary functions and rope frequencies, against the libraries'."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from backends.cpu.kernels.sampling import _log
from backends.models.portable import cos_and_sin
from backends.models.rope import read_rope

TRAINED = {"original_max_position_embeddings": 8192}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, **TRAINED}
FACTORS = {"short_factor": [1.1] * 32, "long_factor": [1 + n / 3 for n in range(32)], **TRAINED}


def test_cosines_and_sines_are_within_a_rounding_of_the_true_ones():
    numbers = np.random.default_rng(0)
    angles = (2 ** numbers.uniform(-30, 26, 100_000)).astype(np.float32).astype(np.float64)
    np.testing.assert_allclose(cos_and_sin(angles), (np.cos(angles), np.sin(angles)), rtol=1e-15)


def test_the_samplers_logarithm():
    values = [1.0, 1 + 2**-23, 1.5, *np.random.default_rng(0).uniform(1, 3e5, 1000)]
    np.testing.assert_allclose([*map(_log, values)], [*map(math.log, values)], rtol=1e-15)


@pytest.mark.parametrize("theta", [1e4, 1e5, 5e5, 1e6])
@pytest.mark.parametrize(
    "settings",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
        LLAMA3 | {"high_freq_factor": 4.0},
        LLAMA3 | {"high_freq_factor": 1.0},
        {"rope_type": "yarn", "factor": 16.0, **TRAINED},
        {"rope_type": "yarn", "factor": 16.0, "truncate": False, "beta_fast": 16.0, **TRAINED},
        {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.7, **TRAINED},
        {"rope_type": "yarn", "factor": 16.0, "attention_factor": 1.2, **TRAINED},
        {"rope_type": "longrope", "partial_rotary_factor": 0.5, **FACTORS},
    ],
)
def test_frequencies_are_those_of_transformers(settings, theta):
    given = {"head_dim": 128, "max_position_embeddings": 131072}
    config = AutoConfig.for_model(
        "llama", rope_parameters=settings | {"rope_theta": theta}, **given
    )
    rope, compute = (
        read_rope(config, 128, may_be_partial=True),
        ROPE_INIT_FUNCTIONS[settings["rope_type"]],
    )
    frequencies, amplitude = compute(config, seq_len=10_000)
    ours = torch.tensor(rope.inverse_frequencies + (0,) * rope.gap)
    # torch's powers may miss by the last bit.
    torch.testing.assert_close(ours, frequencies, rtol=3e-7, atol=0)
    assert rope.amplitude == pytest.approx(amplitude, rel=1e-15)
    if rope.short:
        short = compute(config, seq_len=1)[0]
        torch.testing.assert_close(torch.tensor(rope.short), short, rtol=3e-7, atol=0)
