"""Describes a local model from its files and its settings. No weight is read."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import suppress
from typing import Any

from backends.chat.templates.template import ChatTemplate
from backends.contract.description import ModelDescription
from backends.contract.errors import UnsupportedModelError
from backends.contract.sampling import NEUTRAL, TUNING_FIELDS
from backends.local.defaults import sampling_defaults, system_prompt_of
from backends.models.source import ModelSource
from backends.runtime.files import ModelFiles
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.remarks import without_remarks
from backends.weights.packed_integers import packed_modules


def describe_files(options: LocalOptions, files: ModelFiles) -> ModelDescription:
    """Describe a model that is not loaded."""
    with without_remarks():
        source = open_source(options, files)
        template = None
        if source.tokenizer and source.task == "generate":
            template = ChatTemplate(source.tokenizer, options.default_chat_template_kwargs)
        longest = getattr(source.config.get_text_config(), "max_position_embeddings", None)
        with suppress(UnsupportedModelError):
            longest = source.decoder.context_length
        return describe(source, options, template, options.max_model_len or longest)


def describe(
    source: ModelSource,
    options: LocalOptions,
    template: ChatTemplate | None,
    context_length: int | None,
) -> ModelDescription:
    task = source.task
    values = _values_by_format(source)
    commonest = max(values, key=values.__getitem__, default="")
    weight_type = source.quantization or source.file_type or commonest
    dimensions = None
    if source.retrieval and task == "embed":
        dimensions = source.retrieval.dimensions(source.config.get_text_config().hidden_size)
    parameters = _parameters(source, options) if task == "generate" else {}
    return ModelDescription(
        architecture=source.config.model_type,
        tasks=(task,),
        context_length=context_length,
        dimensions=dimensions,
        reasons=bool(template and template.formats.get("thought_format")),
        takes_images=source.vision is not None,
        parameter_count=values.total(),
        file_format="gguf" if source.path.is_file() else "safetensors",
        weight_type=weight_type.upper(),
        template=template.source if template else "",
        system_prompt=system_prompt_of(source, options),
        opening_messages=source.opening_messages,
        parameters=parameters,
    )


def _values_by_format(source: ModelSource) -> Counter[str]:
    values: Counter[str] = Counter()
    with suppress(UnsupportedModelError):
        checkpoint = source.open_weights()
        packed = packed_modules(checkpoint.tensors)
        tensors = [checkpoint.get(f"{module}.weight") for module in sorted(packed)]
        for name, stored in checkpoint.tensors.items():
            if name.rpartition(".")[0] not in packed:
                tensors.append(stored)
        for tensor in filter(None, tensors):
            values[tensor.format] += math.prod(tensor.shape)
    return values


def _parameters(source: ModelSource, options: LocalOptions) -> dict[str, Any]:
    """Return the defaults that have an effect."""
    defaults = sampling_defaults(source, options)
    parameters = {}
    for name in (*TUNING_FIELDS, "seed"):
        value = getattr(defaults, name)
        if value not in (None, getattr(NEUTRAL, name)):
            parameters[name] = value
    if defaults.stop:
        parameters["stop"] = list(defaults.stop)
    if most := source.generation_config.get("max_new_tokens"):
        parameters["num_predict"] = most
    return parameters
