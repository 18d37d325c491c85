"""Settings of a transformers config that several GGUF architectures state alike."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.contract.errors import StartupError

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

# The values of `expert_gating_func`. Families must import without the gguf package.
_SOFTMAX = 1
_SIGMOID = 2
_GATINGS = {_SOFTMAX: "softmax", _SIGMOID: "sigmoid"}
_YARN = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_log_multiplier": "mscale_all_dim",
}


def size_settings(keys: Keys) -> dict[str, Any]:
    """Return the sizes that every architecture has."""
    file = keys.file
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None:
        raise StartupError(f"{file.path} has no weights: it lacks token_embd.weight")
    width = keys.size("embedding_length")
    heads = _head_count(keys)
    has_mlp = keys.optional("feed_forward_length", object) or not keys.optional("expert_count", int)
    tokens = file.optional("tokenizer.ggml.tokens", list)
    labels = keys.optional("classifier.output_labels", list)
    return {
        "vocab_size": len(tokens) if tokens else embedding.shape[0],
        "max_position_embeddings": keys.size("context_length"),
        "num_hidden_layers": keys.layers,
        "hidden_size": width,
        "intermediate_size": keys.sizes("feed_forward_length")[0] if has_mlp else width,
        "num_attention_heads": heads,
        "num_labels": len(labels) if labels else 1,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }


def decoder_settings(keys: Keys) -> dict[str, Any]:
    """Return the settings that every causal architecture has."""
    return window_settings(keys) | {
        "num_key_value_heads": max(keys.sizes("attention.head_count_kv", _head_count(keys))),
        "head_dim": head_dim(keys),
        "rms_norm_eps": norm_epsilon(keys),
        "rope_parameters": rope_settings(keys),
        "rope_amplitude": keys.optional("rope.scaling.attn_factor", float) or 1.0,
        "tie_word_embeddings": "output.weight" not in keys.file.tensors,
    }


def norm_epsilon(keys: Keys) -> float:
    """Return the RMS norms' epsilon. Some files have it under the key of layer norms."""
    name = "attention.layer_norm_rms_epsilon"
    if keys.optional(name, float) is None and keys.optional("attention.layer_norm_epsilon", float):
        name = "attention.layer_norm_epsilon"
    return float(keys.required(name, float))


def _head_count(keys: Keys) -> int:
    """Return the most heads of any layer. A recurrent layer has none."""
    return max(1, *keys.sizes("attention.head_count"))


def head_dim(keys: Keys) -> int:
    default = keys.size("embedding_length") // _head_count(keys)
    return keys.size("attention.key_length", default, largest=4096)


def rope_settings(keys: Keys) -> dict[str, Any]:
    """Return a config's `rope_parameters`."""
    rope = {"rope_type": "default", "rope_theta": keys.optional("rope.freq_base", float) or 1e4}
    whole = head_dim(keys)
    rotary_dim = keys.size("rope.dimension_count", whole, largest=whole)
    # A little over, since transformers rounds the product down.
    rope["partial_rotary_factor"] = min(1.0, (rotary_dim + 0.01) / whole)
    kind = keys.optional("rope.scaling.type", str) or "linear"
    factor = keys.optional("rope.scaling.factor", float)
    if not factor:
        factor = keys.optional("rope.scale_linear", float)
    if kind == "none" or not factor:
        return rope
    if kind == "yarn":
        rope |= _yarn_settings(keys)
    return rope | {"rope_type": kind, "factor": factor}


def _yarn_settings(keys: Keys) -> dict[str, Any]:
    settings: dict[str, Any] = {"original_max_position_embeddings": original_length(keys)}
    for key, name in _YARN.items():
        value = keys.optional(f"rope.scaling.{key}", float)
        if value:
            settings[name] = value
    if "mscale_all_dim" in settings:
        settings["mscale"] = 1.0
    return settings


def original_length(keys: Keys) -> int:
    """Return the context length that the model had before its rope was scaled."""
    return keys.size("rope.scaling.original_context_length", keys.size("context_length"))


def window_settings(keys: Keys, period: int = 0) -> dict[str, Any]:
    """Return which layers have a sliding window, and its size.

    Unless the file says otherwise, the last layer of each `period` sees everything.
    """
    has_window = keys.optional("attention.sliding_window", int)
    pattern_key = "attention.sliding_window_pattern"
    pattern = keys.optional(pattern_key, object)
    if isinstance(pattern, list):
        slides = [bool(flag) for flag in keys.sizes(pattern_key)]
    else:
        if pattern:
            period = keys.size(pattern_key)
        slides = [period == 0 or (index + 1) % period != 0 for index in range(keys.layers)]
    if not has_window:
        kinds = ["full_attention"] * len(slides)
        return {"layer_types": kinds, "sliding_window": None} if period else {}
    return {
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in slides],
        "sliding_window": keys.size("attention.sliding_window"),
        "use_sliding_window": True,
    }


def expert_settings(keys: Keys, count_name: str = "num_experts") -> dict[str, Any]:
    """Return the sizes of a mixture. Without a key of its own, an expert is as wide as an MLP."""
    width_key = "expert_feed_forward_length"
    if not keys.optional(width_key, object):
        width_key = "feed_forward_length"
    return {
        count_name: keys.size("expert_count", largest=1 << 16),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size(width_key),
    }


def router_settings(keys: Keys) -> dict[str, Any]:
    """Return the settings of a router like DeepSeek's, with those of its experts."""
    has_bias = keys.has_tensor(".exp_probs_b.bias")
    # Some early files lack the key. Only routers with a sigmoid have a bias.
    gating = keys.optional("expert_gating_func", int) or (_SIGMOID if has_bias else _SOFTMAX)
    if gating not in _GATINGS:
        raise StartupError(f"{keys.file.path} has the unknown expert_gating_func {gating}")
    groups = keys.optional("expert_group_count", int) or 1
    return expert_settings(keys, "n_routed_experts") | {
        "scoring_func": _GATINGS[gating],
        "n_group": groups,
        "topk_group": keys.optional("expert_group_used_count", int) or groups,
        "n_shared_experts": keys.optional("expert_shared_count", int) or 0,
        "norm_topk_prob": bool(keys.optional("expert_weights_norm", bool)),
        "routed_scaling_factor": keys.optional("expert_weights_scale", float) or 1.0,
    }


def bias_settings(keys: Keys) -> dict[str, Any]:
    """Return which layers have biases. Only the tensors tell."""
    return {
        "attention_bias": keys.has_tensor(".attn_q.bias"),
        "mlp_bias": keys.has_tensor(".ffn_up.bias"),
    }
