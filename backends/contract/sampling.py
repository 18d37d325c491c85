"""Sampling parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from backends.contract.checks import check_number
from backends.contract.errors import RequestError

# In tokens. DRY counts a longer repetition as one of this length, which bounds its cost.
LONGEST_REPETITION = 64
# In characters, as in llama.cpp.
LONGEST_BREAKER = 40
_MOST_BREAKERS = 256
_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 10),
    "repeat_penalty": (0.01, 10),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "typical_p": (0, 1),
    "top_n_sigma": (-1, 100),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "dry_multiplier": (0, 100),
    "dry_base": (0, 100),
}
_INTEGER_RANGES: dict[str, tuple[float, float]] = {
    "top_k": (-1, 2**31 - 1),
    "repeat_last_n": (-1, 2**31 - 1),
    "dry_allowed_length": (1, LONGEST_REPETITION),
    "dry_penalty_last_n": (-1, 2**31 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (0, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
}
_ALL_RANGES = _RANGES | _INTEGER_RANGES
# The value of `max_tokens` that asks for the rest of the context, and of `seed` for a random one.
NO_LIMIT = -1
# What a model's generation config or the operator may give a default for.
WHOLE_TUNING_FIELDS = ("top_k", "repeat_last_n", "dry_allowed_length", "dry_penalty_last_n")
TUNING_FIELDS = (*_RANGES, *WHOLE_TUNING_FIELDS)
# The samplers that come from llama.cpp: the field that turns each on, and those that tune it.
LLAMA_CPP_SAMPLERS = {
    "typical_p": (),
    "top_n_sigma": (),
    "xtc_probability": ("xtc_threshold",),
    "dry_multiplier": (
        "dry_base",
        "dry_allowed_length",
        "dry_penalty_last_n",
        "dry_sequence_breakers",
    ),
}
# The window of `repeat_penalty` in llama.cpp and Ollama, unless `repeat_last_n` gives another.
REPEAT_LAST_N = 64
_WHOLE_CONTEXT = 2**31 - 1
# vLLM's names for the model's own distribution, and for the one that a token is drawn from.
RAW_LOGPROBS = "raw_logprobs"
PROCESSED_LOGPROBS = "processed_logprobs"
LOGPROBS_MODES = (RAW_LOGPROBS, PROCESSED_LOGPROBS)


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are chosen, and when a reply ends. None leaves a value to the model."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # llama.cpp's. With either, all penalties count the last tokens of prompt and reply alike.
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    # With any of these four samplers on, the temperature comes last, as it does in llama.cpp.
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: tuple[str, ...] | None = None
    # One of `LOGPROBS_MODES`. A prompt's logprobs are raw in both.
    logprobs_mode: str | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _ALL_RANGES.items():
            value = getattr(self, name)
            if value is not None:
                check_number(name, value, low, high, whole=name in _INTEGER_RANGES)
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false", param=name)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise RequestError("each stop string must be text, and not empty", param="stop")
        if len({self.repetition_penalty, self.repeat_penalty} - {None}) > 1:
            message = "repetition_penalty and repeat_penalty disagree"
            raise RequestError(message, param="repetition_penalty")
        if self.dry_multiplier and self.dry_base is not None and self.dry_base < 1:
            raise RequestError("dry_base must be at least 1", param="dry_base")
        _check_breakers(self.dry_sequence_breakers or ())
        if self.logprobs_mode not in (None, *LOGPROBS_MODES):
            modes = " or ".join(LOGPROBS_MODES)
            message = f"logprobs_mode must be {modes}, not {self.logprobs_mode!r:.40}"
            raise RequestError(f"{message}; logits are not returned", param="logprobs_mode")

    @property
    def repetition(self) -> float:
        """The repetition penalty, under either name."""
        return self.repetition_penalty or self.repeat_penalty or 1.0

    @property
    def penalty_window(self) -> int | None:
        """How many of the last tokens all penalties count.

        None is vLLM's rule: repetition counts the whole context, and the others the reply."""
        if self.repeat_last_n is None:
            return None if self.repeat_penalty is None else REPEAT_LAST_N
        return _WHOLE_CONTEXT if self.repeat_last_n == NO_LIMIT else self.repeat_last_n

    @property
    def penalises(self) -> bool:
        """Whether any penalty has an effect."""
        has_penalty = self.repetition != 1 or bool(self.frequency_penalty or self.presence_penalty)
        return has_penalty and self.penalty_window != 0

    @property
    def llama_cpp_samplers(self) -> list[str]:
        """Those of `LLAMA_CPP_SAMPLERS` that are on."""
        # Above one half, no two tokens can both reach the threshold.
        xtc_can_act = (self.xtc_threshold or 0) <= 0.5
        is_on = {
            "typical_p": self.typical_p not in (None, 1),
            "top_n_sigma": (self.top_n_sigma or 0) > 0,
            "xtc_probability": bool(self.xtc_probability) and xtc_can_act,
            "dry_multiplier": bool(self.dry_multiplier) and self.dry_penalty_last_n != 0,
        }
        return [name for name in is_on if is_on[name]]

    @staticmethod
    def parse(
        *, stop: Any = (), stop_token_ids: Any = (), logit_bias: Any = None, **plain: Any
    ) -> SamplingParams:
        """Read JSON values: one stop string or a list, and token ids as the keys of an object."""
        for name in ("seed", "max_tokens"):
            if plain.get(name) == NO_LIMIT:
                del plain[name]
        # Front ends send the settings of DRY while it is off, and then this one may be 0.
        if plain.get("dry_allowed_length") == 0 and not plain.get("dry_multiplier"):
            del plain["dry_allowed_length"]
        breakers = plain.get("dry_sequence_breakers")
        if isinstance(breakers, list):
            plain["dry_sequence_breakers"] = tuple(breakers)
        if isinstance(stop, str):
            stop = [stop] if stop else []
        for name, value in (("stop", stop), ("stop_token_ids", stop_token_ids)):
            if not isinstance(value, list | tuple):
                raise RequestError(f"{name} must be a list", param=name)
        try:
            bias = {int(token): value for token, value in (logit_bias or {}).items()}
        except (ValueError, TypeError, AttributeError):
            message = "logit_bias must map token ids to numbers"
            raise RequestError(message, param="logit_bias") from None
        return SamplingParams(
            stop=tuple(stop), stop_token_ids=tuple(stop_token_ids), logit_bias=bias, **plain
        )

    def with_defaults(self, defaults: SamplingParams) -> SamplingParams:
        """Return the parameters with each missing value taken from `defaults`."""
        names = (parameter.name for parameter in fields(self))
        unset = {name for name in names if getattr(self, name) is None}
        # Each name of the repetition penalty keeps its meaning, whichever the defaults use.
        if self.repetition_penalty is not None:
            unset -= {"repeat_penalty", "repeat_last_n"}
        if self.repeat_penalty is not None:
            unset -= {"repetition_penalty"}
        inherited = {name: getattr(defaults, name) for name in unset}
        return replace(self, **inherited, stop=self.stop or defaults.stop)


def _check_breakers(breakers: object) -> None:
    if (
        not isinstance(breakers, tuple)
        or len(breakers) > _MOST_BREAKERS
        or not all(isinstance(text, str) and 0 < len(text) <= LONGEST_BREAKER for text in breakers)
    ):
        raise RequestError(
            f"dry_sequence_breakers must list at most {_MOST_BREAKERS} texts, "
            f"each of 1 to {LONGEST_BREAKER} characters",
            param="dry_sequence_breakers",
        )


# What samplers do where neither the request nor the model sets a value.
NEUTRAL = SamplingParams(
    temperature=1.0,
    top_p=1.0,
    top_k=0,
    min_p=0.0,
    repetition_penalty=1.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
)
