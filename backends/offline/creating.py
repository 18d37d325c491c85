"""Makes an alias from a Modelfile or from a chat, after checking that it would serve."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from backends.contract.errors import RequestError, StartupError
from backends.contract.messages import Message, Role
from backends.contract.sampling import WHOLE_TUNING_FIELDS, SamplingParams
from backends.local.description import describe_files
from backends.runtime.files import files_of_alias
from backends.runtime.modelfile_settings import PARAMETERS
from backends.runtime.options import LocalOptions
from backends.text.files import read_text
from backends.weights.aliases import Alias, check_alias_name, find_alias, save_alias
from backends.weights.modelfile import RUNNER_PARAMETERS, Instruction, Modelfile, instructions_in
from backends.weights.projector_files import is_projector

log = logging.getLogger("tidemill.model")

_INTEGER_PARAMETERS = (*WHOLE_TUNING_FIELDS, "seed", "num_predict")
# Samplers that we lack, each with the value at which it is off.
_OFF = {"mirostat": 0, "tfs_z": 1}
_WITHOUT_EFFECT = (*RUNNER_PARAMETERS, "mirostat_tau", "mirostat_eta")
_ROLES = ("system", "user", "assistant")
_TEXTS = ("from", "system", "template", "adapter", "renderer")
# The format of calls is found from the template, and the others change no answer.
_SKIPPED = ("parser", "draft", "license", "requires")


def create_alias(name: str, alias: Alias, *, download: bool = True) -> None:
    """Store an alias. If it starts from another one, it takes over that one's settings."""
    check_alias_name(name)
    if base := find_alias(alias.model):
        modelfile = alias.modelfile.over(base.modelfile)
        alias = Alias(
            base.model, modelfile, alias.adapter or base.adapter, alias.projector or base.projector
        )
    options = LocalOptions(name, download=download)
    describe_files(options, files_of_alias(alias, options))
    save_alias(name, alias)


def read_modelfile(path: Path) -> Alias:
    texts: dict[str, str] = {}
    parameters: dict[str, Any] = {}
    messages: list[Message] = []
    for instruction in instructions_in(read_text(path), str(path)):
        try:
            if instruction.name == "parameter":
                set_parameter(parameters, instruction.key, instruction.value)
            elif instruction.name == "message":
                messages.append(_message(instruction))
            elif instruction.name == "from" and "from" in texts:
                texts["projector"] = instruction.value
            elif instruction.name in _TEXTS:
                texts[instruction.name] = instruction.value
            elif instruction.name not in _SKIPPED:
                raise RequestError(f"{instruction.name.upper()} is not an instruction")
        except RequestError as error:
            raise StartupError(f"{path}, line {instruction.line}: {error}") from error
    if "from" not in texts:
        raise StartupError(f"{path} has no FROM line")
    modelfile = Modelfile(
        parameters,
        texts.get("system"),
        messages,
        texts.get("template"),
        renderer=texts.get("renderer"),
    )
    adapter = anchored(texts["adapter"], path.parent) if "adapter" in texts else None
    model = anchored(texts["from"], path.parent)
    projector = anchored(texts["projector"], path.parent) if "projector" in texts else None
    # Ollama takes the two FROM lines in either order.
    if projector and is_projector(model):
        model, projector = projector, model
    return Alias(model, modelfile, adapter, projector)


def anchored(model: str, folder: Path) -> str:
    """Return a model's absolute path if it lies in the folder, and else its name as it is."""
    path = folder / Path(model).expanduser()
    return str(path.absolute()) if path.exists() else model


def set_parameter(parameters: dict[str, Any], name: str, text: str) -> None:
    """Add one of Ollama's parameters, or raise `RequestError`. Stop strings add up."""
    if name == "stop":
        parameters["stop"] = [*parameters.get("stop", ()), text]
    elif name in PARAMETERS:
        value = _number(name, text)
        sampling_of({**parameters, name: value})
        parameters[name] = value
    elif name in _WITHOUT_EFFECT:
        log.warning("%s has no effect here; see the flags of tidemill serve", name)
    elif name not in _OFF or _number(name, text) != _OFF[name]:
        raise RequestError(f"{name} is not supported; these are: {', '.join(PARAMETERS)}")


def sampling_of(parameters: Mapping[str, Any]) -> SamplingParams:
    others = {name: value for name, value in parameters.items() if name != "num_predict"}
    most = parameters.get("num_predict", 0)
    return SamplingParams.parse(**others, max_tokens=most if most > 0 else None)


def _number(name: str, text: str) -> float:
    is_whole = name in _INTEGER_PARAMETERS
    parse: Callable[[str], float] = int if is_whole else float
    try:
        return parse(text)
    except ValueError:
        kind = "a whole number" if is_whole else "a number"
        raise RequestError(f"{name} must be {kind}, not {text!r}") from None


def _message(instruction: Instruction) -> Message:
    if instruction.key not in _ROLES:
        raise RequestError(f"a message's role must be one of {', '.join(_ROLES)}")
    return {"role": cast(Role, instruction.key), "content": instruction.value}
