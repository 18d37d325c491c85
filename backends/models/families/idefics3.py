"""Idefics3 and SmolVLM: an encoder in front of a language model of another family."""

from __future__ import annotations

from typing import Any

from backends.models.decoder import Decoder
from backends.models.families import family_of
from backends.models.family import Family, text_config
from backends.models.weights import Weights


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    return family_of(text.model_type).build(text, weights)


FAMILY = Family(build, encoder="smolvlm:SmolVlm")
