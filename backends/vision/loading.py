"""Opens the processor that prepares a model's pictures."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

from backends.contract.errors import StartupError
from backends.models.source import ModelSource
from backends.vision.processor import Processor


def open_processor(source: ModelSource) -> Processor:
    assert source.vision is not None
    module, _, name = source.vision.processor.partition(":")
    processor_class = getattr(import_module(f"backends.vision.processors.{module}"), name)
    processor: Processor = processor_class(source)
    return processor


def check_servable(source: ModelSource, processor: Processor) -> None:
    """Refuse a model whose pictures could not be decoded, or could be faked by typed text."""
    if not (find_spec("PIL") and find_spec("av")):
        message = 'a vision model needs Pillow and PyAV: run pip install ".[vision]" in a clone'
        raise StartupError(message)
    # Only special tokens are kept from clients who type them.
    if not source.tokenizer or not processor.placeholder_ids <= source.tokenizer.special_ids:
        raise StartupError("the model's image placeholder is no special token of its tokenizer")
