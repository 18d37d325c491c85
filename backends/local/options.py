"""Settings of a local backend. Each is a config key and, if it has help, a flag and a variable."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from backends.errors import RequestError, StartupError
from backends.resources import parse_size
from backends.sampling import SamplingParams

DEVICES = ("auto", "cpu")
SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


def setting(default: Any, explanation: str, *, at_least: float | None = None) -> Any:
    return field(default=default, metadata={"help": explanation, "at_least": at_least})


def check_minimums(options: Any) -> None:
    for each in fields(options):
        value, minimum = getattr(options, each.name), each.metadata.get("at_least")
        if minimum is not None and value is not None and not value >= minimum:
            raise StartupError(f"{each.name} must be at least {minimum}, not {value}")


def check_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value.lower() not in choices:
        raise StartupError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


@dataclass(frozen=True)
class LocalOptions:
    model: str
    device: str = setting("auto", "Where the model runs: auto or cpu.")
    threads: int | None = setting(None, "Compute threads. Default: the usable cores.", at_least=1)
    max_model_len: int | None = setting(None, "Context length. Default: the model's.", at_least=2)
    max_num_seqs: int = setting(128, "Sequences that run at once.", at_least=1)
    max_num_batched_tokens: int | None = setting(None, "Tokens in one step.", at_least=1)
    max_waiting: int = setting(512, "Sequences that may wait; more get 429.", at_least=1)
    kv_cache_memory: int | str | None = setting(None, "Size of the KV cache, such as 2GiB.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV cache of shared prefixes.")
    enable_chunked_prefill: bool = setting(True, "Spread long prompts over several steps.")
    logits_chunk_size: int = setting(128, "Rows of logits computed at once.", at_least=1)
    max_tokens_cap: int | None = setting(None, "The largest max_tokens allowed.", at_least=1)
    trust_remote_code: bool = setting(False, "Run Python code that comes with the model.")
    instruction_set: str | None = None
    skip_tokenizer_init: bool = False
    sampling: dict[str, int | float] = field(default_factory=dict)
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_minimums(self)
        check_choice("device", self.device, DEVICES)
        for name in self.sampling:
            check_choice("a key of sampling", name, SAMPLING_DEFAULTS)
        try:
            SamplingParams(**self.sampling_overrides)
            parse_size(self.kv_cache_memory or 0)
        except RequestError as error:
            raise StartupError(f"sampling.{error}") from error
        except ValueError as error:
            raise StartupError(f"kv_cache_memory: {error}") from error

    @property
    def sampling_overrides(self) -> dict[str, Any]:
        return {name.lower(): value for name, value in self.sampling.items()}

    @property
    def kv_cache_bytes(self) -> int | None:
        return None if self.kv_cache_memory is None else parse_size(self.kv_cache_memory)
