"""Lets a command line that was written for vLLM or llama-server work here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from backends.contract.errors import StartupError

_SAME = {
    theirs: ours
    for ours, spellings in {
        "--max-model-len": ("-c", "--ctx-size", "--context-length"),
        "--tensor-parallel-size": ("-tp", "--tp", "--tp-size"),
        "--max-num-seqs": ("-np", "--parallel"),
        "--max-num-batched-tokens": ("-ub", "--ubatch-size"),
        "--max-tokens-cap": ("-n", "--n-predict", "--predict"),
        "--threads": ("-t",),
        "--served-model-name": ("-a", "--alias"),
        "--draft-model": ("-md", "--model-draft"),
        "--quantization": ("-q",),
        "--chat-template": ("--chat-template-file",),
        "--default-chat-template-kwargs": ("--chat-template-kwargs",),
        "--sampling": ("--override-generation-config",),
        "--kv-cache-memory": ("--kv-cache-memory-bytes",),
        "--system-prompt": ("--system",),
    }.items()
    for theirs in spellings
}
_SWITCHES = {
    **dict.fromkeys(("--embedding", "--embeddings"), ("--task", "embed")),
    **dict.fromkeys(("--rerank", "--reranking"), ("--task", "rerank")),
    "--disable-log-requests": ("--no-enable-log-requests",),
    "--offline": ("--no-download",),
}
_NAMING_A_MODEL = ("-m", "--model", "--model-path")
_NAMING_A_GGUF = ("-hf", "-hfr", "--hf-repo")
_GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_FORMATS = "the format is found from the model's chat template"
# Whether each takes a value, and why it is not needed.
_NOT_NEEDED = {
    "--enable-auto-tool-choice": (False, "tools are always on"),
    "--tool-call-parser": (True, _FORMATS),
    "--reasoning-parser": (True, _FORMATS),
    "--jinja": (False, "the model's chat template is always used"),
    "--metrics": (False, "/metrics is always on"),
    **dict.fromkeys(("-cb", "--cont-batching"), (False, "batching is always continuous")),
    **dict.fromkeys(("-fa", "--flash-attn"), (False, "there is one kind of attention")),
    **dict.fromkeys(("-b", "--batch-size"), (True, "--max-num-batched-tokens sets a step's size")),
    **dict.fromkeys(_GPU_LAYERS, (True, "a GPU takes the whole model, or none of it")),
}
_REFUSED = {
    **dict.fromkeys(("--lora", "--lora-modules", "--enable-lora"), "serve the adapter's folder"),
    **dict.fromkeys(("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"), "use --kv-cache-dtype"),
    **dict.fromkeys(
        ("--temp", "--top-k", "--top-p", "--min-p", "--repeat-penalty"),
        """use --sampling '{"temperature": 0.7, "top_k": 40}'""",
    ),
}
# None leaves the flag out.
_VALUES: dict[str, dict[str, str | None]] = {
    "--dtype": {"half": "float16", "float": "float32"},
    "--max-model-len": dict.fromkeys(("0", "-1", "auto")),
    "--max-num-seqs": {"-1": None},
    "--max-tokens-cap": {"-1": None},
    "--threads": {"-1": None},
}


def respelled(
    words: Sequence[str], takes_value: Mapping[str, bool], say: Callable[[str], object]
) -> list[str]:
    """`takes_value` has the command's own flags, which keep their meaning."""
    return list(_Respelling(words, takes_value, say))


class _Respelling:
    def __init__(
        self, words: Sequence[str], takes_value: Mapping[str, bool], say: Callable[[str], object]
    ) -> None:
        self._left, self._own, self._say = list(reversed(words)), takes_value, say

    def __iter__(self) -> Iterator[str]:
        while self._left and self._left[-1] != "--":
            word = self._left.pop()
            flag, joined, value = word.partition("=")
            flag = flag.replace("_", "-")
            meant = self._flag(flag, value if joined else None)
            yield from [word] if meant is None else meant
        yield from reversed(self._left)

    def _flag(self, flag: str, given: str | None) -> list[str] | None:
        """None for any other word."""

        def value() -> str:
            if given is None and not self._left:
                raise StartupError(f"{flag} needs a value")
            return self._left.pop() if given is None else given

        ours = flag if flag in self._own else _SAME.get(flag, "")
        if self._own.get(ours):
            meant = _VALUES.get(ours, {}).get(text := value(), text)
            return [] if meant is None else [ours, meant]
        if ours in self._own or flag in _SWITCHES:
            return list(_SWITCHES.get(flag, [ours])) if given is None else None
        if flag in _NAMING_A_MODEL + _NAMING_A_GGUF:
            name = value()
            return [f"{name}:Q4_K_M" if flag in _NAMING_A_GGUF and ":" not in name else name]
        if flag in _REFUSED:
            raise StartupError(f"there is no {flag}; {_REFUSED[flag]}")
        if flag not in _NOT_NEEDED:
            return None
        has_value, reason = _NOT_NEEDED[flag]
        # Newer releases of llama-server give -fa a value.
        has_value |= self._left[-1:] in (["on"], ["off"], ["auto"])
        if has_value and value() == "0" and flag in _GPU_LAYERS:
            return ["--device", "cpu"]
        self._say(f"{flag} is not needed: {reason}")
        return []
