"""One module for each `model_type` that our own runners run. Each has a `FAMILY`."""

from __future__ import annotations

from importlib import import_module

from backends.contract.errors import UnsupportedModelError
from backends.models.family import Family

MODEL_TYPES = (
    "bert",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "gpt_oss",
    "granite",
    "idefics3",
    "lfm2",
    "llama",
    "ministral3",
    "mistral",
    "mistral3",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_moe",
    "qwen3_vl",
    "roberta",
    "smollm3",
    "xlm_roberta",
)
# A dense decoder with the usual parts, for a check of a device.
TYPICAL_MODEL_TYPE = "qwen3"


def _module(model_type: str) -> str:
    """Return a family's module. A vision model shares it with its language model."""
    return model_type.removesuffix("_text").replace("-", "_")


def is_known(model_type: str) -> bool:
    return _module(model_type) in MODEL_TYPES


def is_bidirectional(model_type: str) -> bool:
    return is_known(model_type) and family_of(model_type).is_bidirectional


def family_of(model_type: str) -> Family:
    if not is_known(model_type):
        known = ", ".join(MODEL_TYPES)
        raise UnsupportedModelError(f"the architecture {model_type!r} is not one of {known}")
    family: Family = import_module(f"{__name__}.{_module(model_type)}").FAMILY
    return family
