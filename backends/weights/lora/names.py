"""Names by which an adapter's tensors meet those of its base."""

from __future__ import annotations

# The same module has these in its name or not, depending on the class that was trained.
_WRAPPERS = {
    "backbone",
    "base_layer",
    "base_model",
    "language_model",
    "model",
    "text_model",
    "transformer",
}
# Releases of transformers differ in these, and checkpoints keep the old ones.
_OLD_NAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".self_attn.gate_proj.": ".self_attn.g_proj.",
    ".router.layer.": ".router.",
    "vision_tower.vision_model.": "vision_tower.",
}
_EMBEDDINGS = {
    "embed_tokens.weight",
    "embeddings.weight",
    "gpt_neox.embed_in.weight",
    "word_embeddings.weight",
    "wte.weight",
}
LM_HEAD = "lm_head.weight"


def plain_name(name: str) -> str:
    """Return a tensor's name without the parts that depend on the class that was trained."""
    for old, new in _OLD_NAMES.items():
        name = name.replace(old, new)
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def is_embedding(plain: str) -> bool:
    """Tell whether a plain name is that of a language model's embedding."""
    return plain in _EMBEDDINGS
