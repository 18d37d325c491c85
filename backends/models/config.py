"""The switches of our decoder, read from a transformers config."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

from backends.contract.errors import StartupError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
# Vision models, each with the prefix of its language model's tensors.
VISION_FAMILIES = {"idefics3": "model.text_model.", "qwen3_vl": "model.language_model."}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class UnsupportedModelError(StartupError):
    """Our decoder cannot run this model, though transformers may."""


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    renormalise: bool
    layers: frozenset[int]


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    context_length: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    # The angle that each pair of dimensions turns by for one position.
    rope_frequencies: tuple[float, ...]
    rope_amplitude: float
    windows: tuple[int | None, ...]
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    experts: Experts | None
    # How many of the first layers have media features added after them.
    deepstack_layers: int = 0


def decoder_config(config: Any) -> DecoderConfig:
    if config.model_type in VISION_FAMILIES:
        return _language_model(config)
    _require_supported(config)
    family, heads = config.model_type, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = config.num_key_value_heads or heads
    if heads % kv_heads or head_dim % 2:
        raise StartupError(
            f"{heads} heads of size {head_dim} with {kv_heads} KV heads is not a valid attention"
        )
    frequencies, amplitude = _rope(config, head_dim)
    attention_bias = family not in ("mistral", "qwen2") and config.attention_bias
    return DecoderConfig(
        vocabulary=config.vocab_size,
        context_length=_context_length(config),
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        epsilon=config.rms_norm_eps,
        rope_frequencies=frequencies,
        rope_amplitude=amplitude,
        windows=_windows(config),
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family.startswith("qwen3"),
        experts=_experts(config) if family == "qwen3_moe" else None,
    )


def _language_model(config: Any) -> DecoderConfig:
    text = copy.copy(config.text_config)
    text.tie_word_embeddings = config.tie_word_embeddings
    text.quantization_config = getattr(config, "quantization_config", None)
    if config.model_type != "qwen3_vl":
        return decoder_config(text)
    # For text its three axes of position are equal, which makes it a plain Qwen3.
    text.model_type, text.sliding_window = "qwen3", None
    text.layer_types = ["full_attention"] * text.num_hidden_layers
    levels = min(len(config.vision_config.deepstack_visual_indexes), text.num_hidden_layers)
    return replace(decoder_config(text), deepstack_layers=levels)


def _require_supported(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise UnsupportedModelError(
            f"the architecture {config.model_type!r} is not one of {', '.join(FAMILIES)}"
        )
    if getattr(config, "quantization_config", None):
        raise UnsupportedModelError("the checkpoint is quantised in a transformers format")
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedModelError(f"the activation {config.hidden_act!r} is not SiLU")
    rope = config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedModelError(f"the rope settings {rope} are not supported")


def _rope(config: Any, head_dim: int) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return tuple((1.0 / rope["rope_theta"] ** exponents).tolist()), 1.0
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return tuple(frequencies.tolist()), float(amplitude)


def _context_length(config: Any) -> int:
    rope, length = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings alone.
        return max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return length


def _windows(config: Any) -> tuple[int | None, ...]:
    window = None if config.model_type == "llama" else config.sliding_window
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(window if kind == "sliding_attention" else None for kind in config.layer_types)
    return (window,) * int(config.num_hidden_layers)


def _experts(config: Any) -> Experts:
    if not 0 < config.num_experts_per_tok <= config.num_experts:
        raise StartupError(
            f"{config.num_experts_per_tok} experts a token cannot be chosen "
            f"from {config.num_experts}"
        )
    sparse = range(
        config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step
    )
    return Experts(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        renormalise=config.norm_topk_prob,
        layers=frozenset(sparse) - set(config.mlp_only_layers or ()),
    )
