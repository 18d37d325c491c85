"""Templates for the models whose prompts Ollama writes in code, and whose files may have none."""

from __future__ import annotations

from importlib.resources import files

# By the name of Ollama's renderer.
_FILES = {
    "gemma4": "gemma4",
    "gemma4-small": "gemma4",
    "gemma4-large": "gemma4",
    "lfm2": "lfm2",
    "lfm2-thinking": "lfm2",
    "qwen3.5": "qwen3_5",
    "qwen3-vl-instruct": "qwen3_vl",
    "qwen3-vl-thinking": "qwen3_vl",
}
_CONSTANTS = {"qwen3-vl-thinking": {"thinks": True}}


def built_in_template(renderer: str, **constants: bool) -> str | None:
    """Return the Jinja template that stands for a renderer, with these variables set."""
    if renderer not in _FILES:
        return None
    constants |= _CONSTANTS.get(renderer, {})
    settings = "".join(f"{{% set {name} = {value} %}}\n" for name, value in constants.items())
    return settings + files(__name__).joinpath(f"{_FILES[renderer]}.jinja").read_text("utf-8")
