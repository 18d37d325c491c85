"""Sampling parameters, and what a runner needs to draw one sequence's tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from backends.contract.errors import RequestError
from backends.vision.features import Media

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Below this, dividing by the temperature overflows; the result is the best token anyway.
GREEDY_BELOW = 1e-5

_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 10),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
_INTEGER_RANGES: dict[str, tuple[float, float]] = {
    "top_k": (-1, 2**31 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (0, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
}
# What a model's generation config or the operator may give a default for.
TUNING_FIELDS = (*_RANGES, "top_k")


def check_number(name: str, value: object, low: float, high: float, *, whole: bool = False) -> None:
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):  # type: ignore[operator]
        kind = "an integer" if whole else "a number"
        message = f"{name} must be {kind} from {low} to {high}, not {value!r:.40}"
        raise RequestError(message, param=name)


def check_token_ids(ids: Iterable[object], vocabulary: int, param: str) -> None:
    for token in ids:
        if type(token) is not int or not 0 <= token < vocabulary:
            message = f"{param} has the token id {token!r:.40}; ids go from 0 to {vocabulary - 1}"
            raise RequestError(message, param=param)


@dataclass(frozen=True)
class SamplingParams:
    """None leaves a value to the model's defaults."""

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

    def __post_init__(self) -> None:
        for ranges in (_RANGES, _INTEGER_RANGES):
            for name, (low, high) in ranges.items():
                if (value := getattr(self, name)) is not None:
                    check_number(name, value, low, high, whole=ranges is _INTEGER_RANGES)
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false", param=name)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise RequestError("each stop string must be text, and not empty", param="stop")

    @staticmethod
    def parse(
        *, stop: Any = (), stop_token_ids: Any = (), logit_bias: Any = None, **plain: Any
    ) -> SamplingParams:
        """From JSON values: one stop string or a list, and token ids as the keys of an object."""
        stops = ([stop] if stop else []) if isinstance(stop, str) else stop
        for name, value in (("stop", stops), ("stop_token_ids", stop_token_ids)):
            if not isinstance(value, list | tuple):
                raise RequestError(f"{name} must be a list", param=name)
        try:
            bias = {int(token): value for token, value in (logit_bias or {}).items()}
        except (ValueError, TypeError, AttributeError):
            message = "logit_bias must map token ids to numbers"
            raise RequestError(message, param="logit_bias") from None
        return SamplingParams(
            stop=tuple(stops), stop_token_ids=tuple(stop_token_ids), logit_bias=bias, **plain
        )

    def with_defaults(self, defaults: SamplingParams) -> SamplingParams:
        unset = (each.name for each in fields(self) if getattr(self, each.name) is None)
        return replace(self, **{name: getattr(defaults, name) for name in unset})


@dataclass(eq=False)
class Recipe:
    """The context that travels with a sequence to its runner."""

    params: SamplingParams
    key: int
    stop_ids: tuple[int, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    probe_ids: tuple[int, ...] = ()
    # One bit for each token that may come next, or None if all may.
    allowed_tokens: Callable[[], NDArray[np.int32] | None] | None = None
    media: Media | None = None
    # Runners keep what they derive from a recipe here, each under a key of its own.
    runner_state: dict[object, Any] = field(default_factory=dict)

    @property
    def inverse_temperature(self) -> float:
        """0 stands for greedy decoding."""
        temperature = 1.0 if self.params.temperature is None else self.params.temperature
        return 0.0 if temperature < GREEDY_BELOW else 1 / temperature

    @property
    def top_p(self) -> float:
        return 1.0 if self.params.top_p is None else self.params.top_p

    def top_k(self, vocabulary: int) -> int:
        """0 stands for no limit."""
        top_k = self.params.top_k or 0
        return top_k if 0 < top_k < vocabulary else 0


def noise_key(seed: int, choice: int) -> int:
    digest = hashlib.sha256(f"{seed}/{choice}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
