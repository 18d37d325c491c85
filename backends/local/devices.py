"""Chooses what runs a model."""

from __future__ import annotations

import logging

from backends.errors import StartupError
from backends.local.options import LocalOptions
from backends.local.placement import Placement
from backends.models.config import UnsupportedModelError
from backends.models.source import ModelSource

log = logging.getLogger("tidemill.model")


def place(source: ModelSource, options: LocalOptions, kind: str) -> Placement:
    if kind != "transformers":
        try:
            return _place_decoder(source, options, kind)
        except UnsupportedModelError as error:
            if kind != "auto" or source.path.is_file():
                raise
            log.warning("Running on transformers, which is slower and not exact: %s", error)
    from backends.generic.placement import place_on_transformers

    return place_on_transformers(source, options)


def _place_decoder(source: ModelSource, options: LocalOptions, kind: str) -> Placement:
    from backends.cpu.placement import place_on_cpu

    if "cuda" in (kind, options.device) or options.tensor_parallel_size > 1:
        raise StartupError("only one CPU process is supported")
    return place_on_cpu(source.decoder_config(), source.open_weights(), options)
