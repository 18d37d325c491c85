"""Finds out how a stored model would run, from its descriptions and without reading a weight."""

from __future__ import annotations

from dataclasses import dataclass, replace

from backends.contract.errors import StartupError, UnsupportedModelError, one_line
from backends.contract.request import Task
from backends.local.defaults import sampling_defaults
from backends.models.source import ModelSource, quantization_settings
from backends.runtime.machine import available_memory
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.remarks import without_remarks
from backends.weights.short_names import suggestions_for
from backends.weights.snapshots import IncompleteModelError

_VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")


@dataclass(frozen=True)
class Outlook:
    """How a model would run."""

    # None if it cannot be served, and then `cause` says why.
    task: Task | None = None
    exact: bool = False
    cause: str = ""
    # Whether the cause is a download that has not finished.
    is_incomplete: bool = False
    context_length: int | None = None
    takes_images: bool = False


def outlook(options: LocalOptions) -> Outlook:
    """Find out whether a model can be served, for which task, and whether exactly."""
    try:
        with without_remarks():
            source = open_source(replace(options, download=False, skip_tokenizer_init=True))
            if not _has_vocabulary(source):
                raise IncompleteModelError(options.model, "its tokenizer")
            sampling_defaults(source, options)  # Refuses values that a start would.
            return _outlook_of(source)
    except StartupError as error:
        return Outlook(cause=one_line(error), is_incomplete=isinstance(error, IncompleteModelError))


def first_model_advice() -> str:
    """Return a sentence for someone who has no model yet."""
    fitting = suggestions_for(available_memory())
    names = ", ".join(f"{model.name} ({model.gigabytes:g} GB)" for model in fitting)
    smallest = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return f"Get one with tidemill pull. These fit this machine's memory: {names or smallest}"


def _has_vocabulary(source: ModelSource) -> bool:
    folders = [source.path]
    if source.adapter and source.adapter.folder:
        folders.append(source.adapter.folder)
    found = (any(folder.glob(pattern)) for folder in folders for pattern in _VOCABULARY_FILES)
    return source.path.is_file() or any(found)


def _outlook_of(source: ModelSource) -> Outlook:
    try:
        context = source.decoder.context_length
    except UnsupportedModelError:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        config = source.config
        is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if not is_causal or config.is_encoder_decoder or source.retrieval or source.path.is_file():
            raise
        if quantization_settings(config):
            from backends.transformers.weights import check_quantization

            check_quantization(config)
        longest = getattr(config.get_text_config(), "max_position_embeddings", None)
        return Outlook("generate", context_length=longest)
    takes_images = source.vision is not None
    return Outlook(source.task, exact=True, context_length=context, takes_images=takes_images)
