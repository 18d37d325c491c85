"""A GGUF file's tensors under their transformers names, and in transformers' row order."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gguf
import numpy as np

from backends.contract.errors import StartupError
from backends.contract.sizes import format_size
from backends.weights.gguf.reader import GgufFile, TensorEntry
from backends.weights.tensors import KERNEL_FORMATS, Checkpoint, StoredTensor, decode

log = logging.getLogger("tidemill.model")

ROPE_DIVISORS = "rope_freqs.weight"
_WIDENED = "F16"
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}


def gguf_checkpoint(file: GgufFile, config: Any) -> Checkpoint:
    checkpoint: Checkpoint = {}
    for name, entry in file.tensors.items():
        if name == ROPE_DIVISORS:
            continue
        pattern = _transformers_name(name, config.num_hidden_layers)
        if pattern is None:
            raise StartupError(
                f"{file.path} has the tensor {name!r}, which its config has no use for"
            )
        for index, part in enumerate(_experts(entry) if "{}" in pattern else [entry]):
            tensor = _stored(name, part)
            if config.model_type == "llama" and re.search(r"attn_[qk]\.", name):
                tensor = _unpermuted(tensor, config.head_dim)
            checkpoint[pattern.format(index)] = tensor
    _report_widening(file)
    return checkpoint


def _transformers_name(name: str, layers: int) -> str | None:
    if not (match := _NAME.fullmatch(name)):
        return None
    layer, stem, kind = match.groups()
    if layer is None:
        return f"{_OUTER[stem]}.{kind}" if stem in _OUTER else None
    known = stem in _IN_LAYER and int(layer) < layers
    return f"model.layers.{layer}.{_IN_LAYER[stem]}.{kind}" if known else None


def _experts(entry: TensorEntry) -> Iterator[TensorEntry]:
    count, size = entry.shape[0], entry.nbytes // max(entry.shape[0], 1)
    for index in range(count if size else 0):
        yield replace(entry, shape=entry.shape[1:], offset=entry.offset + index * size, nbytes=size)


def _stored(name: str, entry: TensorEntry) -> StoredTensor:
    tensor = StoredTensor(entry.format, entry.shape, entry.read)
    if entry.format in KERNEL_FORMATS:
        return tensor
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.format]]
    try:
        decode(np.zeros((1, block_bytes), np.uint8), entry.format)
    except NotImplementedError:
        raise StartupError(f"{name} has the type {entry.format}, which cannot be decoded") from None
    return tensor.convert(_WIDENED)


def _unpermuted(tensor: StoredTensor, head_dim: int) -> StoredTensor:
    """Llama files put the two dimensions that rotate together side by side; we keep them half
    a head apart."""
    if tensor.shape[0] % head_dim:
        return tensor  # The check of shapes will name it.
    pairs = np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2)
    return tensor.reorder_rows(pairs.transpose(0, 2, 1).ravel())


def _report_widening(file: GgufFile) -> None:
    if widened := [entry for entry in file.tensors.values() if entry.format not in KERNEL_FORMATS]:
        log.warning(
            "No kernel reads %s, so %d tensors are widened to float16: %s in place of %s",
            ", ".join(sorted({entry.format for entry in widened})),
            len(widened),
            format_size(2 * sum(int(np.prod(entry.shape)) for entry in widened)),
            format_size(sum(entry.nbytes for entry in widened)),
        )
