"""Gives a model the settings of its Modelfile."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from backends.chat.templates.built_in import built_in_template
from backends.chat.templates.go.comparison import lost_from_template
from backends.chat.templates.go.syntax import GoTemplateError
from backends.chat.templates.go.template import GoTemplate
from backends.contract.errors import StartupError
from backends.contract.sampling import TUNING_FIELDS
from backends.models.source import ModelSource
from backends.weights.modelfile import Modelfile

log = logging.getLogger("tidemill.model")

PARAMETERS = (*TUNING_FIELDS, "stop", "seed", "num_predict")


def with_modelfile(source: ModelSource, modelfile: Modelfile) -> ModelSource:
    """Apply the lines PARAMETER, SYSTEM and MESSAGE."""
    parameters = modelfile.parameters
    if unused := [name for name in parameters if name not in PARAMETERS]:
        log.warning("Not using these parameters of the Modelfile: %s", ", ".join(unused))
    return replace(
        source,
        generation_config=_generation_config(source, parameters),
        seed=parameters.get("seed"),
        system_prompt=modelfile.system_prompt or "",
        opening_messages=modelfile.messages,
    )


def _generation_config(source: ModelSource, parameters: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(source.generation_config)
    if "temperature" in parameters:
        config.pop("do_sample", None)
    if "repeat_penalty" in parameters:
        config.pop("repetition_penalty", None)
    config |= {name: parameters[name] for name in TUNING_FIELDS if name in parameters}
    # A negative number stands for no limit.
    if parameters.get("num_predict", 0) > 0:
        config["max_new_tokens"] = parameters["num_predict"]
    if stops := parameters.get("stop"):
        # A stop string that is one added token becomes an end token.
        added = source.tokenizer.added if source.tokenizer else {}
        added_ids = {token.content: token_id for token_id, token in added.items()}
        end_ids = {added_ids[text] for text in stops if text in added_ids}
        config["eos_token_id"] = sorted(source.eos_ids | end_ids)
        config["stop_strings"] = [text for text in stops if text and text not in added_ids]
    return config


def chat_template_of(source: ModelSource, modelfile: Modelfile) -> Any:
    """Choose between the model's own chat template, the Modelfile's, and one of ours."""
    assert source.tokenizer is not None
    pretrained = source.tokenizer.pretrained
    own = pretrained.chat_template
    # Beside a renderer, Ollama keeps a template that it never runs.
    template = None if modelfile.renderer else modelfile.template
    if template is not None and not _stands_in(pretrained, modelfile):
        return go_template(template)
    if own or not modelfile.renderer:
        return own
    # The small models of Gemma 4 are those with an embedding for each layer.
    is_large = not getattr(source.config.get_text_config(), "hidden_size_per_layer_input", 0)
    template = built_in_template(modelfile.renderer, is_large=is_large)
    if template is None:
        log.warning("Chats need --chat-template: we lack Ollama's renderer %s", modelfile.renderer)
    return template


def go_template(source: str) -> GoTemplate:
    if not re.search(r"\.(Prompt|Messages)\b", source):
        raise StartupError("the TEMPLATE must be Go's, and write .Prompt or .Messages")
    try:
        return GoTemplate(source)
    except GoTemplateError as error:
        raise StartupError(f"the TEMPLATE cannot be read as Go's, in its {error}") from error


def _stands_in(pretrained: Any, modelfile: Modelfile) -> bool:
    """Tell whether the model's own template does all that the Modelfile's does to a plain chat."""
    own = pretrained.chat_template
    if isinstance(own, dict):
        own = own.get("default")
    if not (own and modelfile.may_be_a_translation):
        return False
    end_tokens = f"{pretrained.bos_token or ''} {pretrained.eos_token or ''}"
    return lost_from_template(modelfile.template or "", own, end_tokens) is None
