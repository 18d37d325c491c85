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
    model_type, layout = gguf_family(keys)
    settings = size_settings(keys)
    if not is_bidirectional(model_type):
        settings |= decoder_settings(keys)
    settings |= layout.settings(keys)
    if "num_experts_per_tok" not in settings and keys.optional("expert_count", int):
        raise StartupError(f"{path} is a {keys.architecture} with experts, which is not supported")
    keys.finish()
    try:
        return AutoConfig.for_model(model_type + layout.suffix, **settings), layout
    except Exception as error:
        raise StartupError(f"the keys of {path} do not fit: {one_line(error)}") from error


def gguf_family(keys: Keys) -> tuple[str, GgufLayout]:
    """Return the `model_type` of a file's architecture, and its layout."""
    layouts = [
        (model_type, layout)
        for model_type in MODEL_TYPES
        for layout in family_of(model_type).gguf_layouts
    ]
    known = {
        layout.architecture: (model_type, layout)
        for model_type, layout in layouts
        if not layout.is_for_experts
    }
    if keys.architecture not in known:
        raise StartupError(
            f"{keys.file.path} has the architecture {keys.architecture!r}; "
            f"GGUF files can be served for {', '.join(known)}"
        )
    if keys.optional("expert_count", int):
        for model_type, layout in layouts:
            if layout.is_for_experts and layout.architecture == keys.architecture:
                return model_type, layout
    return known[keys.architecture]
