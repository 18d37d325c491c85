"""Translates the flags of vLLM and llama-server that are more than another name for one of ours.

Plain aliases are in `flags.py`, and the option parser takes those.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping, Sequence

import typer
from typer.core import TyperOption

from backends.contract.errors import StartupError

_TASKS = {
    "--embedding": "embed",
    "--embeddings": "embed",
    "--rerank": "rerank",
    "--reranking": "rerank",
}
# NAME=PATH, or vLLM's JSON.
_ADAPTER = re.compile(r"(?!-).+=|\{")
_MODEL_FLAGS = ("-m", "--model", "--model-path")
_GGUF_FLAGS = ("-hf", "-hfr", "--hf-repo")
_GPU_LAYER_FLAGS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
# Each with the reason why it is not needed.
_NEEDLESS_SWITCHES = {
    "--enable-auto-tool-choice": "tools are always on",
    "--enable-lora": "--lora-modules and --lora-dir are enough",
    "--jinja": "the model's chat template is always used",
    "--metrics": "/metrics is always on",
    **dict.fromkeys(("-cb", "--cont-batching"), "batching is always continuous"),
    **dict.fromkeys(("-fa", "--flash-attn"), "there is one kind of attention"),
}
_NEEDLESS_OPTIONS = {
    **dict.fromkeys(
        ("--tool-call-parser", "--reasoning-parser"),
        "the format is found from the model's chat template",
    ),
    **dict.fromkeys(("-b", "--batch-size"), "--max-num-batched-tokens sets a step's size"),
    **dict.fromkeys(
        ("--max-loras", "--max-cpu-loras", "--max-loras-per-batch", "--max-lora-rank"),
        "a step takes any number of adapters, of ranks up to 512",
    ),
    **dict.fromkeys(_GPU_LAYER_FLAGS, "a GPU takes the whole model, or none of it"),
}
# Each with what to do instead.
_REFUSED = {
    **dict.fromkeys(("--lora", "--lora-scaled"), "use --lora-modules NAME=PATH"),
    **dict.fromkeys(("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"), "use --kv-cache-dtype"),
    **dict.fromkeys(
        ("--temp", "--top-k", "--top-p", "--min-p", "--repeat-penalty"),
        """use --sampling '{"temperature": 0.7, "top_k": 40}'""",
    ),
}
# For each setting, their values and ours. None stands for our default.
_VALUES: dict[str | None, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "max_model_len": {"0": None, "-1": None, "auto": None},
    "max_num_seqs": {"-1": None},
    "max_tokens_cap": {"-1": None},
    "threads": {"-1": None},
}


def respelled(words: Sequence[str], options: Mapping[str, TyperOption]) -> list[str]:
    """Return a command line in our own terms. `options` has the command's options, by flag."""
    remaining = deque(words)
    result = []
    while remaining and remaining[0] != "--":
        result += _translate(remaining.popleft(), remaining, options)
    return [*result, *remaining]


def _translate(word: str, remaining: deque[str], options: Mapping[str, TyperOption]) -> list[str]:
    """Return the words that stand for one word. A flag's value is taken from `remaining`."""
    flag, equals, attached_value = word.partition("=")
    flag = flag.replace("_", "-")

    def take_value() -> str:
        if equals:
            return attached_value
        if not remaining:
            raise StartupError(f"{flag} needs a value")
        return remaining.popleft()

    if flag in options:
        option = options[flag]
        if option.is_flag:
            return [flag + equals + attached_value]
        value = take_value()
        if option.name == "lora_modules":
            return [flag, value, *_more_adapters(flag, remaining)]
        our_value = _VALUES.get(option.name, {}).get(value, value)
        return [] if our_value is None else [flag, our_value]
    if flag in _TASKS and not equals:
        return ["--task", _TASKS[flag]]
    if flag == "--no-mmproj" and not equals:
        return ["--mmproj", "none"]
    if flag in _MODEL_FLAGS:
        return [take_value()]
    if flag in _GGUF_FLAGS:
        name = take_value()
        return [name if ":" in name else f"{name}:Q4_K_M"]
    if flag in _REFUSED:
        raise StartupError(f"there is no {flag}; {_REFUSED[flag]}")
    if flag in _NEEDLESS_OPTIONS:
        value = take_value()
        if flag in _GPU_LAYER_FLAGS and value == "0":
            return ["--device", "cpu"]
        _report_needless(flag, _NEEDLESS_OPTIONS[flag])
        return []
    if flag in _NEEDLESS_SWITCHES:
        # Newer releases of llama-server give -fa a value.
        if remaining and remaining[0] in ("on", "off", "auto"):
            take_value()
        _report_needless(flag, _NEEDLESS_SWITCHES[flag])
        return []
    return [word]


def _more_adapters(flag: str, remaining: deque[str]) -> list[str]:
    """Take the further adapters that follow one flag, and give each its own."""
    words: list[str] = []
    while remaining and _ADAPTER.match(remaining[0]):
        words += flag, remaining.popleft()
    return words


def _report_needless(flag: str, reason: str) -> None:
    typer.echo(f"tidemill: {flag} is not needed: {reason}", err=True)
