"""A model's description, in the shape of POST /api/show."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from backends.contract.description import ModelDescription
from backends.weights.modelfile import Modelfile, modelfile_text
from gateway.http.documents import Json

_MAGNITUDES = ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K"))


def shown(name: str, model: ModelDescription) -> Json:
    family = model.architecture
    model_info: Json = {"general.architecture": family, "general.basename": name}
    sizes = {
        "general.parameter_count": model.parameter_count,
        f"{family}.context_length": model.context_length,
        f"{family}.embedding_length": model.dimensions,
    }
    model_info |= {key: size for key, size in sizes.items() if size}
    settings = Modelfile(model.parameters, model.system_prompt or None, model.opening_messages)
    return {
        "modelfile": modelfile_text(name, settings),
        "parameters": "\n".join(parameter_lines(model.parameters)),
        "template": model.template,
        "system": model.system_prompt,
        "messages": list(model.opening_messages),
        "details": details(model),
        "model_info": model_info,
        "capabilities": _capabilities(model),
    }


def details(model: ModelDescription) -> Json:
    family = model.architecture
    return {
        "parent_model": "",
        "format": model.file_format,
        "family": family,
        "families": [family] if family else [],
        "parameter_size": _short_count(model.parameter_count),
        "quantization_level": model.weight_type,
    }


def parameter_lines(parameters: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for each parameter. Each stop string is a parameter of its own."""
    for name, given in parameters.items():
        values = given if isinstance(given, list) else [given]
        for value in values:
            yield f"{name:30} {json.dumps(value, ensure_ascii=False)}"


def _capabilities(model: ModelDescription) -> list[str]:
    generates = "generate" in model.tasks
    able = {
        "completion": generates,
        "tools": generates,
        "thinking": model.reasons,
        "vision": model.takes_images,
        "embedding": "embed" in model.tasks,
        "audio": "transcribe" in model.tasks,
    }
    return [name for name, has_it in able.items() if has_it]


def _short_count(count: int) -> str:
    for magnitude, letter in _MAGNITUDES:
        if count >= magnitude:
            return f"{count / magnitude:.1f}{letter}"
    return str(count or "")
