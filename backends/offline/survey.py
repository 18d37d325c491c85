"""Finds out how a stored model would run, from its descriptions and without reading a weight."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace

from backends.contract.errors import StartupError, UnsupportedModelError, one_line
from backends.contract.request import Task
from backends.models.source import ModelSource
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.weights.digest import weight_files


@dataclass(frozen=True)
class Outlook:
    """How a model would run."""

    # None if it cannot be served, and then `cause` says why.
    task: Task | None = None
    exact: bool = False
    cause: str = ""
    context_length: int | None = None


def outlook(options: LocalOptions) -> Outlook:
    """Find out whether a model can be served, for which task, and whether exactly."""
    try:
        with _without_remarks():
            source = open_source(replace(options, download=False, skip_tokenizer_init=True))
            return _outlook_of(source)
    except StartupError as error:
        return Outlook(cause=one_line(error))


def _outlook_of(source: ModelSource) -> Outlook:
    if not weight_files(source.path):
        return Outlook(cause="its weights have not been downloaded")
    try:
        context = source.decoder.context_length
    except UnsupportedModelError:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        config = source.config
        is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if not is_causal or config.is_encoder_decoder or source.retrieval or source.path.is_file():
            raise
        longest = getattr(config.get_text_config(), "max_position_embeddings", None)
        return Outlook("generate", context_length=longest)
    task = source.retrieval.task if source.retrieval else "generate"
    return Outlook(task, exact=True, context_length=context)


@contextlib.contextmanager
def _without_remarks() -> Iterator[None]:
    """Drop this thread's log lines about a model. They will be written if it is loaded."""
    this_thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != this_thread

    log = logging.getLogger("tidemill.model")
    log.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_from_another_thread)
