"""Chooses what runs a model."""

from __future__ import annotations

from backends.local.options import LocalOptions
from backends.local.placement import Placement
from backends.models.config import decoder_config
from backends.models.source import ModelSource


def place(source: ModelSource, options: LocalOptions, kind: str) -> Placement:
    from backends.cpu.placement import place_on_cpu

    return place_on_cpu(decoder_config(source.config), source.open_weights(), options)
