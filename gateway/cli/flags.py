"""Derives a command's flags from the settings dataclasses, so that each is declared once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import typer

from gateway.config.loading import flag_fields
from gateway.config.validation import TOKEN_COUNTS

F = TypeVar("F", bound=Callable[..., None])

# What vLLM, SGLang and llama-server call these settings. " /--flag" turns a setting off.
_ALIASES = {
    "chat_template": ("--chat-template-file",),
    "default_chat_template_kwargs": ("--chat-template-kwargs",),
    "download": (" /--offline",),
    "draft_model": ("-md", "--model-draft"),
    "enable_log_requests": (" /--disable-log-requests",),
    "kv_cache_memory": ("--kv-cache-memory-bytes",),
    "lora_modules": ("--lora-paths",),
    "max_model_len": ("-c", "--ctx-size", "--context-length"),
    "max_num_batched_tokens": ("-ub", "--ubatch-size"),
    "max_num_seqs": ("-np", "--parallel"),
    "max_tokens_cap": ("-n", "--n-predict", "--predict"),
    "mmproj": ("-mm",),
    "quantization": ("-q",),
    "sampling": ("--override-generation-config",),
    "served_model_name": ("-a", "--alias"),
    "system_prompt": ("--system",),
    "tensor_parallel_size": ("-tp", "--tp", "--tp-size"),
    "threads": ("-t",),
    "top_logprobs": ("--max-logprobs",),
}


def flag_names(setting: str, *, is_switch: bool = False) -> list[str]:
    """Return the names under which the option parser takes a setting, ours first."""
    name = setting.replace("_", "-")
    ours = f"--{name}/--no-{name}" if is_switch else f"--{name}"
    return [ours, *_ALIASES.get(setting, ())]


def with_setting_flags(
    *settings_classes: type[Any], only: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[F], F]:
    """Give a command a flag for each setting. It takes them as `**flags`, None if not given."""

    def decorate(command: F) -> F:
        signature = inspect.signature(command, eval_str=True)
        parameters = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        for settings_class, setting in flag_fields(*settings_classes):
            if setting.name not in without and (not only or setting.name in only):
                parameters.append(_parameter_for(settings_class, setting))
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(**flags: Any) -> dict[str, Any]:
    """Return the flags that the command line has set."""
    return {name: value for name, value in flags.items() if value not in (None, [], ())}


def _parameter_for(settings_class: type[Any], setting: Field[Any]) -> inspect.Parameter:
    flag_type = _flag_type(setting.name, get_type_hints(settings_class)[setting.name])
    names = flag_names(setting.name, is_switch=flag_type is bool)
    option = typer.Option(*names, help=_help(setting), show_default=False)
    annotation: Any = Annotated[flag_type | None, option]
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _flag_type(name: str, hint: Any) -> Any:
    """Return the type that the parser reads. Text is converted later, with the config."""
    if get_origin(hint) is tuple:
        return list[str]
    if get_origin(hint) is dict or name in TOKEN_COUNTS:
        return str
    types = set(get_args(hint) or [hint]) - {type(None)}
    return types.pop() if len(types) == 1 else str


def _help(setting: Field[Any]) -> str:
    text: str = setting.metadata["help"]
    if setting.default in (None, (), MISSING) or "Default:" in text:
        return text
    default = str(setting.default)
    if isinstance(setting.default, bool):
        default = default.lower()
    return f"{text} Default: {default}."
