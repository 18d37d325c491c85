"""Qwen4 with a mixture of experts, and embeddings of n-grams in some layers."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from backends.contract.errors import StartupError
from backends.models.decoder import Decoder
from backends.models.families import qwen3_5, qwen3_5_moe, qwen4
from backends.models.family import Family, GgufLayout, flattened, less_one, text_config
from backends.models.layers import NgramMemory
from backends.models.ngrams import NgramHashing
from backends.models.ops import Op
from backends.models.weights import Weights
from backends.weights.tensors import StoredTensor

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

# The constants of an n-gram's hash: their tensors' names, and their keys in a GGUF file.
_HASHING = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}


def _constants(config: Any, weights: Weights, name: str) -> tuple[int, ...]:
    if in_keys := getattr(config, name, None):
        return tuple(in_keys)
    tensor = weights.checkpoint.as_stored(weights.prefix + name)
    if tensor is None or tensor.format != "I64":
        raise StartupError(f"the weights lack the 64-bit integers {weights.prefix}{name}")
    return tuple(tensor.read().view(np.int64).ravel().tolist())


def _memory(config: Any, rows: Op, weights: Weights) -> Op:
    own = weights / "ple_embedding"
    multipliers, offsets, sizes = (_constants(config, own, name) for name in _HASHING)
    heads = (config.ngram_size - 1) * config.heads_per_ngram
    counts = len(multipliers), len(offsets), len(sizes)
    if counts != (config.ngram_size, heads, heads) or min(sizes) < 1 or min(offsets) < 0:
        raise StartupError(f"the constants of {own.name} do not fit the config")
    ends = config.eos_token_id
    hashing = NgramHashing(multipliers, offsets, sizes, ends[0] if isinstance(ends, list) else ends)
    return NgramMemory(qwen4.streams_of(config), hashing, config.ple_conv_kernel_size)(
        rows, weights
    )


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    mixture = qwen3_5_moe.mixture(text, renormalise=text.norm_topk_prob)
    # The config counts layers from one.
    memories = {number - 1: partial(_memory, text) for number in text.ple_layer_ids}
    return qwen4.decoder_of(text, weights, mixture, memories)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings: dict[str, Any] = qwen3_5_moe.gguf_settings(keys) | {
        "hc_count": keys.size("hyper_connection.count"),
        "hc_lowrank": keys.size("hyper_connection.low_rank"),
        "indexer_n_heads": keys.size("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys.size("attention.indexer.key_length"),
        "indexer_budget": keys.size("attention.indexer.top_k"),
        "indexer_compress_ratio": max(keys.sizes("attention.compress_ratios")),
        # No key says so, but llama.cpp has no other.
        "output_gate_type": "sigmoid",
    }
    layers = keys.optional("ple.layers", list)
    if not layers:
        return settings
    settings |= {name: keys.required(key, list) for name, key in _HASHING.items()}
    heads = len(settings["ngram_heads_offsets"])
    return settings | {
        "ple_layer_ids": [index + 1 for index in layers],
        "ple_embed_dim": heads * keys.size("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.size("ple.conv_kernel"),
        "ngram_size": keys.size("ple.ngram_size"),
        "heads_per_ngram": keys.size("ple.heads_per_ngram"),
        "eos_token_id": keys.required("ple.eos_token_id", int),
    }


def _restore(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
    is_of_streams = ".ple.norm_" in name or name.endswith(".hc_norm.weight")
    if is_of_streams:
        return less_one(flattened(tensor))
    return qwen3_5.GGUF.restore(config, name, tensor)


def _stream_names(module: str, stem: str) -> dict[str, str]:
    endings = {
        "hc_norm": "norm",
        "input_mix_weight_down": "down",
        "input_mix_weight_up": "up",
        "block_inject_weight": "inject",
    }
    return {f"{module}.{name}": f"{stem}_{ending}" for name, ending in endings.items()}


_NAMES = {
    **qwen3_5.GGUF.renamed,
    **_stream_names("attn_hyper_connection", "hc_attn"),
    **_stream_names("mlp_hyper_connection", "hc_ffn"),
    **_stream_names("model.hyper_connection_mixer", "output_hc"),
    **{f"self_attn.indexer.{role}_proj": f"indexer.{role}_proj" for role in "qk"},
    **{f"self_attn.indexer.{role}_layernorm": f"indexer.{role}_norm" for role in "qk"},
    **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.ple_embedding.ngram_embedding.weight": "/per_layer_token_embd.weight",
    "ple.ple_embedding.ngram_embedding.weight_scale": "/per_layer_token_embd.scale",
}
_GGUF = GgufLayout("qwen4exp", _gguf_settings, _restore, _NAMES, "_text", names_like="qwen35moe")
FAMILY = Family(build, _GGUF)
