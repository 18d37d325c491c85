"""A transformers config from a GGUF file's keys."""

from __future__ import annotations

from typing import Any

from backends.contract.errors import StartupError, one_line
from backends.models.families import MODEL_TYPES, family_of
from backends.models.family import GgufLayout
from backends.weights.gguf.keys import Keys


def gguf_config(keys: Keys) -> tuple[Any, GgufLayout]:
    from transformers import AutoConfig

    path, (model_type, layout) = keys.file.path, _family(keys)
    settings = _shared_settings(keys) | layout.settings(keys)
    if "num_experts_per_tok" not in settings and keys.optional("expert_count", int):
        raise StartupError(f"{path} is a {keys.architecture} with experts, which is not supported")
    try:
        return AutoConfig.for_model(model_type, **settings), layout
    except Exception as error:
        raise StartupError(f"the keys of {path} do not fit: {one_line(error)}") from error


def _family(keys: Keys) -> tuple[str, GgufLayout]:
    layouts = ((name, family_of(name).gguf) for name in MODEL_TYPES)
    known = {layout.architecture: (name, layout) for name, layout in layouts if layout}
    if keys.architecture not in known:
        raise StartupError(
            f"{keys.file.path} has the architecture {keys.architecture!r}; "
            f"GGUF files can be served for {', '.join(known)}"
        )
    return known[keys.architecture]


def _shared_settings(keys: Keys) -> dict[str, Any]:
    file = keys.file
    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise StartupError(f"{file.path} has no weights: it lacks token_embd.weight")
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", width // heads, largest=4096)
    if keys.size("rope.dimension_count", head_dim) != head_dim:
        raise StartupError(f"{file.path} rotates only part of each head, which is not supported")
    return {
        "vocab_size": len(file.optional("tokenizer.ggml.tokens", list) or ()) or embedding.shape[0],
        "max_position_embeddings": keys.size("context_length"),
        "num_hidden_layers": keys.layers,
        "hidden_size": width,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.required("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(keys),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rope(keys: Keys) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.optional("rope.freq_base", float) or 1e4}
    kind = keys.optional("rope.scaling.type", str) or "linear"
    factor = keys.optional("rope.scaling.factor", float) or keys.optional(
        "rope.scale_linear", float
    )
    if kind == "none" or not factor:
        return rope
    if kind == "yarn":
        original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
        rope["original_max_position_embeddings"] = original
    return rope | {"rope_type": kind, "factor": factor}
