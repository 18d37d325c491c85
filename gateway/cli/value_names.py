"""Names the values of options in help texts, where the parser would print their Python type."""

from __future__ import annotations

from typing import Any

_BY_TYPE = {"int": "N", "float": "NUMBER", "Path": "PATH"}
_NAMES = {
    "N": ("max_model_len", "max_num_batched_tokens", "max_tokens_cap"),
    "SIZE": ("kv_cache_memory", "kv_cache_dir_size", "memory_limit"),
    "JSON": ("sampling", "default_chat_template_kwargs"),
    "FILE": ("config", "chat_template", "mmproj", "session_db"),
    "TEXT": ("system_prompt",),
    "TIME": ("keep_alive",),
    "TYPE": ("quantization",),
    "NAME": ("instruction_set",),
    "MODE": ("truncation",),
}
_BY_NAME = {name: value for value, names in _NAMES.items() for name in names}


def name_values(command: Any) -> None:
    """Name the values of a command's parameters, and of all its subcommands'."""
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            parameter.metavar = parameter.metavar or parameter.name.upper()
            # Typer has no setting that keeps the type from following an argument's name.
            parameter.display_type_rich = lambda ctx: None
        elif not (parameter.metavar or parameter.is_flag):
            by_type = _BY_TYPE.get(parameter.bare_type())
            last_word = parameter.name.rpartition("_")[2].upper()
            parameter.metavar = _BY_NAME.get(parameter.name) or by_type or last_word
    for subcommand in getattr(command, "commands", {}).values():
        name_values(subcommand)
