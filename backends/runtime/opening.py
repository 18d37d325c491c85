"""From the `model` setting to the model's files, whatever their format."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from backends.chat.template_file import read_template
from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models.source import ModelSource, open_folder
from backends.runtime.machine import usable_cpus
from backends.runtime.options import LocalOptions
from backends.text.files import read_json
from backends.weights.digest import WeightsDigest
from backends.weights.hub import locate
from backends.weights.safetensors import shards


def open_source(options: LocalOptions) -> ModelSource:
    template = read_template(options.chat_template) if options.chat_template else None
    source = _open_files(options)
    found = source.retrieval.task if source.retrieval else "generate"
    if options.task.lower() not in ("auto", found):
        raise StartupError(f"task is {options.task}, but this model can only {found}")
    if template and source.tokenizer:
        source.tokenizer.pretrained.chat_template = template
    return source


def start_digest(source: ModelSource, options: LocalOptions) -> WeightsDigest:
    """Of the weights, and of the config that says how they are used."""
    path, threads = source.path, options.threads or usable_cpus()
    if path.is_file():
        from backends.weights.gguf.reader import parts_of

        return WeightsDigest(parts_of(path), None, threads)
    try:
        files = shards(path)
    except UnsupportedModelError:
        files = sorted(path.glob("*.bin"))
    # Loading names a file that is missing.
    return WeightsDigest([*filter(Path.is_file, files)], read_json(path / "config.json"), threads)


def _open_files(options: LocalOptions) -> ModelSource:
    path = locate(
        options.model, trust_remote_code=options.trust_remote_code, revision=options.revision
    )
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
