"""Writes a transformers model as a GGUF file, with the gguf package's own names and quantisers."""

import gguf
import numpy as np
import torch

from backends.weights.fp8 import with_scales
from backends.weights.tensors import StoredTensor

Type = gguf.GGMLQuantizationType
# For the types that the gguf package cannot quantise to: where float16 factors lie in a block.
# A second one is for the minimums, and its weight centres the values.
FACTORS = {
    Type.Q2_K: {80: 1, 82: 1.5},
    Type.Q3_K: {108: 1},
    Type.Q4_K: {0: 1, 2: 7.5},
    Type.Q5_K: {0: 1, 2: 15.5},
    Type.Q6_K: {208: 1},
    **{kind: {0: 1} for kind in Type if kind.name.startswith("IQ")},
}


def set_factors(blocks, kind, at, factors):
    bits = np.asarray(factors, np.float16).reshape(-1, 1)
    if kind != Type.IQ1_M:
        blocks[:, at : at + 2] = bits.view(np.uint8)
        return
    # Here the factor is spread over the top nibbles of the last four words.
    nibbles = bits.view(np.uint16) >> np.arange(0, 16, 4) & 15
    blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4


def stored_rows(values, kind):
    """Quantise; or make random blocks of a similar spread instead."""
    if kind not in FACTORS:
        return gguf.quantize(values, kind)
    count, size = gguf.GGML_QUANT_SIZES[kind]
    numbers = np.random.default_rng(values.size)
    blocks = numbers.integers(0, 256, (values.size // count, size), np.uint8)

    def with_factor(factor):
        for at, weight in FACTORS[kind].items():
            set_factors(blocks, kind, at, factor * weight)
        return blocks.reshape(*values.shape[:-1], -1)

    return with_factor(values.std() / gguf.dequantize(with_factor(1), kind).std())


def quantised_rows(values, name):
    """As `stored_rows`, for any format that kernels read."""
    if name != "FP8":
        return stored_rows(values, Type[name])
    eight_bits = torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    matrix = StoredTensor("F8_E4M3", values.shape, lambda: eight_bits)
    return with_scales("matrix", matrix, None, None).read()


def write_gguf(path, model, kind=Type.F32, *, split=0, change=None):
    """Also overwrites the model's weights with what the file holds, making it the oracle."""
    config, name = model.config, model.config.model_type.replace("_", "")
    writer = gguf.GGUFWriter(path, name, split_max_tensors=split)
    _describe(writer, config)
    architecture = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, weight in _weights(model):
        form = kind if weight.dim() > 1 and not key.endswith("mlp.gate.weight") else Type.F32
        rows = stored_rows(weight.numpy().copy(), form)
        weight.copy_(torch.from_numpy(gguf.dequantize(rows, form).reshape(weight.shape)))
        if name in ("llama", "smollm3") and ("q_proj" in key or "k_proj" in key):
            halves = rows.reshape(
                -1, 2, config.hidden_size // config.num_attention_heads // 2, *rows.shape[1:]
            )
            rows = halves.swapaxes(1, 2).reshape(rows.shape)
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), rows, raw_dtype=form)
    if change:
        change(writer)
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(model):
    for key, parameter in model.named_parameters():
        weight = parameter.detach()
        if key.endswith("gate_up_proj"):
            for part, half in zip(("gate_proj", "up_proj"), weight.chunk(2, dim=1), strict=True):
                yield key.replace("gate_up_proj", f"{part}.weight"), half
        else:
            yield (key if key.endswith((".weight", ".bias")) else f"{key}.weight"), weight


def _describe(writer, config):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if head_dim := getattr(config, "head_dim", None):
        writer.add_key_length(head_dim)
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
