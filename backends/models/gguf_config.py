"""A transformers config from a GGUF file's keys."""

from __future__ import annotations

from typing import Any

from backends.contract.errors import StartupError, one_line
from backends.models.families import MODEL_TYPES, family_of, is_bidirectional
from backends.models.family import GgufLayout
from backends.models.gguf_settings import decoder_settings, size_settings
from backends.weights.gguf.keys import Keys


def gguf_config(keys: Keys) -> tuple[Any, GgufLayout]:
    """Return a file's config, and the layout of its family."""
    from transformers import AutoConfig

    path = keys.file.path
    model_type, layout = _family(keys)
    settings = size_settings(keys)
    if not is_bidirectional(model_type):
        settings |= decoder_settings(keys)
    settings |= layout.settings(keys)
    if "num_experts" not in settings and keys.optional("expert_count", int):
        raise StartupError(f"{path} is a {keys.architecture} with experts, which is not supported")
    keys.finish()
    try:
        return AutoConfig.for_model(model_type + layout.suffix, **settings), layout
    except Exception as error:
        raise StartupError(f"the keys of {path} do not fit: {one_line(error)}") from error


def _family(keys: Keys) -> tuple[str, GgufLayout]:
    known = {}
    for model_type in MODEL_TYPES:
        layout = family_of(model_type).gguf
        if layout:
            known[layout.architecture] = (model_type, layout)
    if keys.architecture not in known:
        raise StartupError(
            f"{keys.file.path} has the architecture {keys.architecture!r}; "
            f"GGUF files can be served for {', '.join(known)}"
        )
    return known[keys.architecture]
