"""Measures and loads a model's vision tower."""

from __future__ import annotations

import math
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from backends.contract.errors import StartupError
from backends.models.source import ModelSource
from backends.vision.encoder import Encoder
from backends.vision.tower import Tower

_FLOAT32_BYTES = 4


def tower_bytes(source: ModelSource) -> int:
    """Count the tower's weights as it holds them, without reading any."""
    prefixes = _encoder_class(source).weight_prefixes
    tensors = source.open_weights().tensors
    shapes = (tensor.shape for name, tensor in tensors.items() if name.startswith(prefixes))
    return _FLOAT32_BYTES * sum(map(math.prod, shapes))


def load_tower(source: ModelSource, threads: int, cache_bytes: int) -> Tower:
    encoder: Encoder = _encoder_class(source)(source, source.open_weights())
    # Only special tokens are kept from clients who type them.
    if not source.tokenizer or not encoder.placeholder_ids <= source.tokenizer.special_ids:
        raise StartupError("the model's image placeholder is no special token of its tokenizer")
    return Tower(encoder, threads, cache_bytes)


def _encoder_class(source: ModelSource) -> Any:
    if not (find_spec("PIL") and find_spec("av")):
        message = 'a vision model needs Pillow and PyAV: run pip install ".[vision]" in a clone'
        raise StartupError(message)
    module, _, name = str(source.vision_encoder).partition(":")
    return getattr(import_module(f"backends.vision.encoders.{module}"), name)
