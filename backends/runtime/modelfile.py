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
    """Applies the Modelfile's PARAMETER and SYSTEM lines, over Ollama's defaults."""
    given = dict(model.parameters)
    sampling = {name: given.pop(name, usual) for name, usual in _SAMPLING_DEFAULTS.items()}
    stops = given.pop("stop", None) or []
    if given:
        log.warning("Not using these parameters of Ollama's model: %s", ", ".join(given))
    added = source.tokenizer.added if source.tokenizer else {}
    markers = {each.content: token for token, each in added.items()}
    ends = {*source.eos_ids, *(markers[text] for text in stops if text in markers)}
    generation = {
        **source.generation_config,
        **sampling,
        "eos_token_id": sorted(ends),
        "stop_strings": [text for text in stops if text and text not in markers],
    }
    return replace(source, generation_config=generation, system_prompt=model.system_prompt)


def check_template(name: str, model: OllamaModel) -> None:
    """Refuses a model whose TEMPLATE does something that the GGUF file's template does not."""
    if model.template is None:
        return
    from backends.weights.gguf.reader import read_gguf

    file = read_gguf(model.weights)
    own = file.optional("tokenizer.chat_template", str) or ""
    tokens = file.optional("tokenizer.ggml.tokens", list) or []
    ends = [file.optional(f"tokenizer.ggml.{end}_token_id", int) for end in ("bos", "eos")]
    spelled = [str(tokens[each]) for each in ends if each is not None and 0 <= each < len(tokens)]
    loss = lost_from_template(model.template, own, " ".join(spelled))
    if loss:
        raise StartupError(
            f"Ollama's {name} has a TEMPLATE of its own, in Go, which we cannot run: {loss}. "
            "Give it in Jinja with --chat-template"
        )
