"""Gives a model from Ollama's store the settings that it has in Ollama."""

from __future__ import annotations

import logging
from dataclasses import replace

from backends.contract.errors import StartupError
from backends.contract.sampling import REPEAT_LAST_N
from backends.models.source import ModelSource
from backends.weights.ollama_store import OllamaModel
from backends.weights.ollama_template import lost_from_template

log = logging.getLogger("tidemill.model")

# Ollama's own. It sends them with every request, so those of the GGUF file never apply.
_SAMPLING_DEFAULTS = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.0,
    "repeat_penalty": 1.0,
    "repeat_last_n": REPEAT_LAST_N,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


def with_modelfile(source: ModelSource, model: OllamaModel) -> ModelSource:
    """Apply the Modelfile's PARAMETER and SYSTEM lines, over Ollama's defaults."""
    parameters = dict(model.parameters)
    sampling = {name: parameters.pop(name, default) for name, default in _SAMPLING_DEFAULTS.items()}
    stops = parameters.pop("stop", None) or []
    if parameters:
        log.warning("Not using these parameters of Ollama's model: %s", ", ".join(parameters))
    # A stop string that is one added token becomes an end token.
    added = source.tokenizer.added if source.tokenizer else {}
    added_ids = {token.content: token_id for token_id, token in added.items()}
    end_ids = set(source.eos_ids)
    end_ids.update(added_ids[text] for text in stops if text in added_ids)
    generation = {
        **source.generation_config,
        **sampling,
        "eos_token_id": sorted(end_ids),
        "stop_strings": [text for text in stops if text and text not in added_ids],
    }
    return replace(source, generation_config=generation, system_prompt=model.system_prompt)


def check_template(name: str, model: OllamaModel) -> None:
    """Refuse a model whose TEMPLATE does something that the GGUF file's template does not."""
    if model.template is None:
        return
    from backends.weights.gguf.reader import read_gguf

    file = read_gguf(model.weights)
    gguf_template = file.optional("tokenizer.chat_template", str) or ""
    tokens = file.optional("tokenizer.ggml.tokens", list) or []
    bos_and_eos = []
    for key in ("tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id"):
        token_id = file.optional(key, int)
        if token_id is not None and 0 <= token_id < len(tokens):
            bos_and_eos.append(str(tokens[token_id]))
    loss = lost_from_template(model.template, gguf_template, " ".join(bos_and_eos))
    if loss:
        raise StartupError(
            f"Ollama's {name} has a TEMPLATE of its own, in Go, which we cannot run: {loss}. "
            "Give it in Jinja with --chat-template"
        )
