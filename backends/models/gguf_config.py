"""A transformers config from a GGUF file's keys."""

from __future__ import annotations

from typing import Any

from backends.contract.errors import StartupError, one_line
from backends.weights.gguf.reader import GgufFile

_FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_LARGEST_SIZE = 1 << 24


class _Keys:
    """The keys under the architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.required("general.architecture", str)

    def size(self, name: str, default: int | None = None, largest: int = _LARGEST_SIZE) -> int:
        key = f"{self.architecture}.{name}"
        value = (
            default if default and key not in self.file.metadata else self.file.required(key, int)
        )
        if not 0 < value <= largest:
            raise StartupError(f"in {self.file.path}, {key} is {value}, which cannot be right")
        return value

    def optional(self, name: str, kind: type[Any]) -> Any:
        return self.file.optional(f"{self.architecture}.{name}", kind)


def gguf_config(file: GgufFile) -> Any:
    from transformers import AutoConfig

    keys = _Keys(file)
    if (family := _FAMILIES.get(keys.architecture)) is None:
        raise StartupError(
            f"{file.path} has the architecture {keys.architecture!r}; "
            f"GGUF files can be served for {', '.join(_FAMILIES)}"
        )
    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise StartupError(f"{file.path} has no weights: it lacks token_embd.weight")
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", width // heads, largest=4096)
    if keys.size("rope.dimension_count", head_dim) != head_dim:
        raise StartupError(f"{file.path} rotates only part of each head, which is not supported")
    settings = {
        "vocab_size": len(file.optional("tokenizer.ggml.tokens", list) or ()) or embedding.shape[0],
        "max_position_embeddings": keys.size("context_length"),
        "num_hidden_layers": keys.size("block_count", largest=len(file.tensors)),
        "hidden_size": width,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": file.required(
            f"{keys.architecture}.attention.layer_norm_rms_epsilon", float
        ),
        "rope_parameters": _rope(keys),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if family == "qwen3_moe":
        settings |= {
            "num_experts": keys.size("expert_count", largest=1 << 16),
            "num_experts_per_tok": keys.size("expert_used_count"),
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
            "norm_topk_prob": True,
        }
    elif keys.optional("expert_count", int):
        raise StartupError(f"{file.path} is a {keys.architecture} with experts; only qwen3moe runs")
    try:
        return AutoConfig.for_model(family, **settings)
    except Exception as error:
        raise StartupError(f"the keys of {file.path} do not fit: {one_line(error)}") from error


def _rope(keys: _Keys) -> dict[str, Any]:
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
