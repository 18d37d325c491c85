"""One module for each `model_type` that our own runners run. Each has a `FAMILY`."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from backends.contract.errors import UnsupportedModelError
from backends.models.family import Family

MODEL_TYPES = (
    "bert",
    "deepseek_v3",
    "distilbert",
    "gemma2",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "glm4_moe",
    "glm4_moe_lite",
    "gpt_oss",
    "granite",
    "granitemoe",
    "granitemoehybrid",
    "idefics3",
    "lfm2",
    "lfm2_moe",
    "lfm3",
    "llama",
    "ministral3",
    "mistral",
    "mistral3",
    "mixtral",
    "modernbert",
    "mpnet",
    "nemotron_h",
    "nomic_bert",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen2_5_vl",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen4",
    "qwen4_exp",
    "qwen4_moe",
    "roberta",
    "smollm3",
    "whisper",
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


def is_encoder(config: Any) -> bool:
    """Tell whether a model's tokens see later ones, so that it cannot generate."""
    if is_bidirectional(config.model_type):
        return not getattr(config, "is_decoder", False)
    return getattr(config, "use_bidirectional_attention", None) is True


def family_of(model_type: str) -> Family:
    if not is_known(model_type):
        known = ", ".join(MODEL_TYPES)
        raise UnsupportedModelError(f"the architecture {model_type!r} is not one of {known}")
    family: Family = import_module(f"{__name__}.{_module(model_type)}").FAMILY
    return family
