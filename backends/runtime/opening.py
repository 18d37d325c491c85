"""Opens a model's files, whatever their format."""

from __future__ import annotations

import logging
from dataclasses import replace

from backends.chat.template_file import read_template
from backends.contract.errors import StartupError
from backends.models.source import ModelSource, open_folder
from backends.runtime.files import ModelFiles, find_files
from backends.runtime.options import LocalOptions
from backends.weights.lora import Adapter
from backends.weights.ollama_store import OllamaModel

log = logging.getLogger("tidemill.model")

_OLLAMAS_SAMPLING = {
    "repeat_penalty": "repetition_penalty",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
}


def open_source(options: LocalOptions, files: ModelFiles | None = None) -> ModelSource:
    template = read_template(options.chat_template) if options.chat_template else None
    source = _open_files(options, files := files or find_files(options))
    found = source.retrieval.task if source.retrieval else "generate"
    if options.task.lower() not in ("auto", found):
        raise StartupError(f"task is {options.task}, but this model can only {found}")
    if template and source.tokenizer:
        source.tokenizer.pretrained.chat_template = template
    return _as_in_ollama(source, files.ollama) if files.ollama else source


def _open_files(options: LocalOptions, files: ModelFiles) -> ModelSource:
    with_tokenizer, task = not options.skip_tokenizer_init, options.task.lower()
    if files.weights.is_file():
        from backends.models.gguf_source import open_gguf

        if options.quantization:
            raise StartupError("quantization is for safetensors; a GGUF file is served as it is")
        return open_gguf(files.weights, with_tokenizer=with_tokenizer, task=task)
    source = open_folder(
        files.weights,
        trust_remote_code=options.trust_remote_code,
        with_tokenizer=with_tokenizer,
        task=task,
        adapter=Adapter(files.adapter) if files.adapter else None,
    )
    return replace(source, quantization=options.quantization)


def _as_in_ollama(source: ModelSource, model: OllamaModel) -> ModelSource:
    """With the defaults of its Modelfile."""
    given, unused = dict(model.parameters), []
    defaults = {ours: given.pop(name) for name, ours in _OLLAMAS_SAMPLING.items() if name in given}
    ends, stops = set(source.eos_ids), given.pop("stop", None) or ()
    if tokenizer := source.tokenizer:
        markers = {each.content: token for token, each in tokenizer.added.items()}
        ends.update(markers[text] for text in stops if text in markers)
        unused = [*given, *(f"stop {text!r}" for text in stops if text not in markers)]
    if unused:
        log.warning("Not using these parameters of Ollama's model: %s", ", ".join(unused))
    generation = {**source.generation_config, **defaults, "eos_token_id": sorted(ends)}
    return replace(source, generation_config=generation, system_prompt=model.system_prompt)
