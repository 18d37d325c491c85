"""Models of real shapes with random weights, so that nothing is downloaded."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from backends.cuda.weights import FLOAT_DTYPES
from backends.models.source import ModelSource
from backends.weights.checkpoint import Checkpoint
from backends.weights.formats import KERNEL_FORMATS
from backends.weights.tensors import StoredTensor

_COMMON = {"hidden_size": 2560, "max_position_embeddings": 40960, "tie_word_embeddings": True}
SHAPES = {
    "qwen3-4b": {
        **_COMMON,
        "model_type": "qwen3",
        "vocab_size": 151936,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "qwen3.5-4b": {
        **_COMMON,
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
TINY = {
    "hidden_size": 256,
    "intermediate_size": 16,
    "vocab_size": 64,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "full_attention_interval": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
# The fewest that have every kind of layer.
FEW_LAYERS = {"num_hidden_layers": 2, "full_attention_interval": 2}


def random_model(shape, device, dtype=torch.bfloat16, **changes):
    """Build a transformers model. On the device `meta` it takes no memory, and reads as zeros."""
    torch.manual_seed(0)
    with torch.device(device):
        config = AutoConfig.for_model(**SHAPES[shape] | changes)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _read(weight):
    rows = weight.reshape(-1, weight.shape[-1]).view(torch.uint8)
    return np.zeros(rows.shape, np.uint8) if weight.is_meta else rows.cpu().numpy()


def _q4_k(outputs, width):
    values = KERNEL_FORMATS["Q4_K"].block_values
    size = KERNEL_FORMATS["Q4_K"].block_bytes
    blocks = np.random.default_rng(0).integers(0, 256, (4099, size), np.uint8)
    # These factors give weights of mean 0 and spread 0.02.
    blocks[:, :4] = (np.array([1, 7.5]) * 0.02 / 260).astype(np.float16).view(np.uint8)
    return np.resize(blocks, (outputs, width // values * size))


def decoder_of(model, *, quantised=False):
    """Return a model's decoder. If `quantised`, its matrices are other random ones in Q4_K."""
    formats = {dtype: name for name, dtype in FLOAT_DTYPES.items()}

    def stored(weight):
        shape = tuple(weight.shape)
        if quantised and len(shape) == 2 and shape[1] % KERNEL_FORMATS["Q4_K"].block_values == 0:
            return StoredTensor("Q4_K", shape, partial(_q4_k, *shape))
        return StoredTensor(formats[weight.dtype], shape, partial(_read, weight.detach()))

    tensors = {name: stored(weight) for name, weight in model.named_parameters()}
    return ModelSource(Path(), model.config, {}, None, partial(Checkpoint, tensors)).decoder
