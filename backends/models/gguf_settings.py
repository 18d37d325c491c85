"""Settings of a transformers config that several GGUF architectures state alike."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.contract.errors import StartupError

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

_YARN = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_log_multiplier": "mscale_all_dim",
}


def size_settings(keys: Keys) -> dict[str, Any]:
    file = keys.file
    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise StartupError(f"{file.path} has no weights: it lacks token_embd.weight")
    width, heads = keys.size("embedding_length"), max(1, *keys.sizes("attention.head_count"))
    has_mlp = keys.optional("feed_forward_length", object) or not keys.optional("expert_count", int)
    return {
        "vocab_size": len(file.optional("tokenizer.ggml.tokens", list) or ()) or embedding.shape[0],
        "max_position_embeddings": keys.size("context_length"),
        "num_hidden_layers": keys.layers,
        "hidden_size": width,
        "intermediate_size": keys.sizes("feed_forward_length")[0] if has_mlp else width,
        "num_attention_heads": heads,
        "num_labels": len(keys.optional("classifier.output_labels", list) or [""]),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def decoder_settings(keys: Keys) -> dict[str, Any]:
    heads = max(1, *keys.sizes("attention.head_count"))
    return window_settings(keys) | {
        "num_key_value_heads": max(keys.sizes("attention.head_count_kv", heads)),
        "head_dim": head_dim(keys),
        "rms_norm_eps": keys.required("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope_settings(keys),
        "rope_amplitude": keys.optional("rope.scaling.attn_factor", float) or 1.0,
        "tie_word_embeddings": "output.weight" not in keys.file.tensors,
    }


def head_dim(keys: Keys) -> int:
    even_share = keys.size("embedding_length") // max(1, *keys.sizes("attention.head_count"))
    return keys.size("attention.key_length", even_share, largest=4096)


def rope_settings(keys: Keys) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.optional("rope.freq_base", float) or 1e4}
    whole = head_dim(keys)
    turned = keys.size("rope.dimension_count", whole, largest=whole)
    # A little over, since transformers rounds the product down.
    rope["partial_rotary_factor"] = min(1.0, (turned + 0.01) / whole)
    kind = keys.optional("rope.scaling.type", str) or "linear"
    factor = keys.optional("rope.scaling.factor", float) or keys.optional(
        "rope.scale_linear", float
    )
    if kind == "none" or not factor:
        return rope
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original_length(keys)
        given = {ours: keys.optional(f"rope.scaling.{key}", float) for key, ours in _YARN.items()}
        rope |= {name: value for name, value in given.items() if value}
        rope |= {"mscale": 1.0} if given["mscale_all_dim"] else {}
    return rope | {"rope_type": kind, "factor": factor}


def original_length(keys: Keys) -> int:
    return keys.size("rope.scaling.original_context_length", keys.size("context_length"))


def window_settings(keys: Keys, period: int = 0) -> dict[str, Any]:
    """Unless the file says which layers slide, the last of each `period` sees everything."""
    window = keys.optional("attention.sliding_window", int)
    name = "attention.sliding_window_pattern"
    if isinstance(pattern := keys.optional(name, object), list):
        sliding = keys.sizes(name)
    else:
        period = keys.size(name) if pattern else period
        sliding = [not period or (index + 1) % period for index in range(keys.layers)]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in sliding]
    if not window:
        return {"layer_types": kinds, "sliding_window": None} if period else {}
    size = keys.size("attention.sliding_window")
    return {"layer_types": kinds, "sliding_window": size, "use_sliding_window": True}


def expert_settings(keys: Keys) -> dict[str, Any]:
    return {
        "num_experts": keys.size("expert_count", largest=1 << 16),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


def bias_settings(keys: Keys) -> dict[str, Any]:
    def has(ending: str) -> bool:
        return any(name.endswith(ending) for name in keys.file.tensors)

    return {"attention_bias": has(".attn_q.bias"), "mlp_bias": has(".ffn_up.bias")}
