"""One module for each `model_type` that our own runners run. Each has a `FAMILY`."""

from __future__ import annotations

from importlib import import_module

from backends.contract.errors import UnsupportedModelError
from backends.models.family import Family

MODEL_TYPES = (
    "idefics3",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_vl",
    "smollm3",
)


def family_of(model_type: str) -> Family:
    if model_type not in MODEL_TYPES:
        known = ", ".join(MODEL_TYPES)
        raise UnsupportedModelError(f"the architecture {model_type!r} is not one of {known}")
    family: Family = import_module(f"{__name__}.{model_type}").FAMILY
    return family
