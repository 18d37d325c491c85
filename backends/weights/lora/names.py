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
EMBEDDING = "embed_tokens.weight"
LM_HEAD = "lm_head.weight"


def plain_name(name: str) -> str:
    """Return a tensor's name without the parts that depend on the class that was trained."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
