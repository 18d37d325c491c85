"""Opens a model's files, whatever their format."""

from __future__ import annotations

import logging
from dataclasses import replace

from backends.chat.templates.template_file import read_template
from backends.contract.errors import StartupError
from backends.models.generation_config import check_generation_config
from backends.models.source import ModelSource, open_folder, quantization_settings
from backends.models.updating import with_weights_in
from backends.runtime.deferred_torch import torch_deferred
from backends.runtime.files import ModelFiles, find_files
from backends.runtime.modelfile_settings import chat_template_of, with_modelfile
from backends.runtime.options import LocalOptions
from backends.text.tokenizer import Tokenizer
from backends.weights.lora.adapter import open_adapter
from backends.weights.packed_integers import is_packed

log = logging.getLogger("tidemill.model")


def open_source(
    options: LocalOptions, files: ModelFiles | None = None, tokenizer: Tokenizer | None = None
) -> ModelSource:
    """Read a model's config, tokenizer and template. Its weights are read later.

    A `tokenizer` is that of an earlier load, and keeps its template.
    """
    template = None
    if options.chat_template and not tokenizer:
        template = read_template(options.chat_template)
    files = files or find_files(options)
    with torch_deferred():
        source = _open_files(options, files, tokenizer)
        if source.projector and source.tokenizer and not options.mmproj and not _can_see(source):
            source = _open_files(options, replace(files, projectors=None), tokenizer)
    task = source.task
    if options.task.lower() not in ("auto", task):
        raise StartupError(f"task is {options.task}, but this model can only {task}")
    if task == "generate":
        check_generation_config(source.generation_config)
    if template and source.tokenizer:
        source.tokenizer.pretrained.chat_template = template
    elif files.modelfile and source.tokenizer and not tokenizer and task == "generate":
        source.tokenizer.pretrained.chat_template = chat_template_of(source, files.modelfile)
    return with_modelfile(source, files.modelfile) if files.modelfile else source


def _can_see(source: ModelSource) -> bool:
    """Tell whether a projector that was merely found gives settings that its processor takes."""
    from backends.vision.loading import open_processor

    try:
        open_processor(source)
    except StartupError as error:
        log.warning("Serving text only: %s", error)
        return False
    return True


def _open_files(
    options: LocalOptions, files: ModelFiles, tokenizer: Tokenizer | None
) -> ModelSource:
    with_tokenizer = not (options.skip_tokenizer_init or tokenizer)
    source = _open_format(options, files, with_tokenizer=with_tokenizer)
    if tokenizer:
        source = replace(source, tokenizer=tokenizer)
    if files.updated:
        trusted = options.trust_remote_code
        source = with_weights_in(source, files.updated, files.opened, trust_remote_code=trusted)
    return source


def _open_format(options: LocalOptions, files: ModelFiles, *, with_tokenizer: bool) -> ModelSource:
    task = options.task.lower()
    if files.weights.is_file():
        from backends.models.gguf_source import open_gguf

        if options.quantization:
            raise StartupError("quantization is for safetensors; a GGUF file is served as it is")
        return open_gguf(
            files.weights,
            with_tokenizer=with_tokenizer,
            task=task,
            opened=files.opened,
            projectors=files.projectors,
        )
    source = open_folder(
        files.weights,
        trust_remote_code=options.trust_remote_code,
        with_tokenizer=with_tokenizer,
        task=task,
        adapter=open_adapter(files.adapter, files.opened) if files.adapter else None,
        opened=files.opened,
    )
    if options.quantization and is_packed(quantization_settings(source.config)):
        raise StartupError("quantization is for weights in floats, and these are integers already")
    quantization = options.quantization or _float_format(source, options)
    return replace(source, quantization=quantization, is_text_only=files.projectors is None)


def _float_format(source: ModelSource, options: LocalOptions) -> str | None:
    """Return the format that a speech model's matrices get when they are not quantised."""
    if not source.speech:
        return None
    # Whisper's files are in float32, but hold the values of float16, which is much faster.
    return "F32" if options.dtype.lower() == "float32" else "F16"
