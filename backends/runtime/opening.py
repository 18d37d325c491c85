"""From the `model` setting to the model's files, whatever their format."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from backends.chat.template_file import read_template
from backends.contract.errors import StartupError
from backends.models.source import ModelSource, open_folder
from backends.runtime.options import LocalOptions
from backends.weights.hub import locate


def find_files(options: LocalOptions) -> Path:
    return locate(
        options.model, trust_remote_code=options.trust_remote_code, revision=options.revision
    )


def open_source(options: LocalOptions, path: Path | None = None) -> ModelSource:
    template = read_template(options.chat_template) if options.chat_template else None
    source = _open_files(options, path or find_files(options))
    found = source.retrieval.task if source.retrieval else "generate"
    if options.task.lower() not in ("auto", found):
        raise StartupError(f"task is {options.task}, but this model can only {found}")
    if template and source.tokenizer:
        source.tokenizer.pretrained.chat_template = template
    return source


def _open_files(options: LocalOptions, path: Path) -> ModelSource:
    with_tokenizer, task = not options.skip_tokenizer_init, options.task.lower()
    if path.is_file():
        from backends.models.gguf_source import open_gguf

        if options.quantization:
            raise StartupError("quantization is for safetensors; a GGUF file is served as it is")
        return open_gguf(path, with_tokenizer=with_tokenizer, task=task)
    source = open_folder(
        path, trust_remote_code=options.trust_remote_code, with_tokenizer=with_tokenizer, task=task
    )
    return replace(source, quantization=options.quantization)
