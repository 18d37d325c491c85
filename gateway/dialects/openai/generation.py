"""The fields that chat and completion requests share."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from backends.contract.checks import check_number
from backends.contract.request import GenerationRequest, Prompt
from backends.contract.sampling import NO_LIMIT, TUNING_FIELDS, SamplingParams
from gateway.config.schema import Limits
from gateway.dialects.limits import check_limits
from gateway.dialects.openai.constraints import ConstraintFields
from gateway.http.fields import Integer, WireModel, agreed, unsupported

_PASSED_ON = (
    *TUNING_FIELDS,
    "ignore_eos",
    "skip_special_tokens",
)
_ALIASES = {
    "seed": "sampling_seed",
    "min_tokens": "min_new_tokens",
    "repetition_penalty": "repeat_penalty",
    "include_stop_str_in_output": "no_stop_trim",
}


class StreamOptions(WireModel):
    hints = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(ConstraintFields):
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "typical_p": (1,),
        "tfs_z": (1,),
        "top_a": (0,),
        "top_n_sigma": (-1, 0),
        "xtc_probability": (0,),
        "dynatemp_range": (0,),
        "dry_multiplier": (0,),
        "mirostat": (0,),
        "mirostat_mode": (0,),
        "n_probs": (0,),
        "stop_regex": ("", []),
        "lora": ([],),
        "lora_path": ("",),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "logits_processors": ([],),
        "custom_logit_processor": (),
        "guided_whitespace_pattern": (),
        "structural_tag": (),
        "truncate_prompt_tokens": (),
        "prompt_embeds": (),
    }
    hints: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "priority": (0,),
        "cache_prompt": (True,),
        "spaces_between_special_tokens": (False,),
    }
    counted: ClassVar[Mapping[str, tuple[str, str]]] = {
        "stop": ("stop_strings", "stop strings"),
        "stop_token_ids": ("bias_entries", "entries in stop_token_ids"),
        "logit_bias": ("bias_entries", "entries in logit_bias"),
    }

    model: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: Integer | None = None
    n: Integer = 1
    stop: str | list[str] = []
    stop_token_ids: list[Integer] = []
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    min_tokens: Integer | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool = True
    logit_bias: dict[str, float] = {}
    prompt_logprobs: Integer | None = None
    return_tokens_as_token_ids: bool = False
    return_token_ids: bool = False
    cache_salt: str = ""
    session_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    # llama.cpp's and SGLang's names.
    n_predict: Integer | None = None
    max_new_tokens: Integer | None = None
    min_new_tokens: Integer | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Integer | None = None
    sampling_seed: Integer | None = None
    no_stop_trim: bool | None = None

    @abc.abstractmethod
    def to_request(self, limits: Limits) -> GenerationRequest: ...

    def _request(self, prompts: Sequence[Prompt], limits: Limits, **more: Any) -> GenerationRequest:
        if self.prompt_logprobs is not None:
            check_number(
                "prompt_logprobs", self.prompt_logprobs, 0, limits.top_logprobs, whole=True
            )
        more.setdefault("prompt_logprobs", self.prompt_logprobs)
        shows_ids = self.return_tokens_as_token_ids or self.return_token_ids
        more["needs_token_ids"] = shows_ids or self.prompt_logprobs is not None
        more["constraint"] = self.constraint()
        if (max_tokens := self._max_tokens()) == NO_LIMIT:
            more["default_max_tokens"] = None
        request = GenerationRequest(
            prompts, self._sampling(max_tokens), self.n, cache_salt=self.cache_salt, **more
        )
        check_limits([request], limits)
        return request

    def _max_tokens(self) -> int | None:
        names = ("max_tokens", "max_completion_tokens", "n_predict", "max_new_tokens")
        given: dict[str, int | None] = {name: getattr(self, name) for name in names}
        for name, count in given.items():
            check_number(name, count or 0, NO_LIMIT, 2**31 - 1, whole=True)
        return agreed(**given)

    def _sampling(self, max_tokens: int | None) -> SamplingParams:
        given = {name: getattr(self, name) for name in _PASSED_ON}
        for name, alias in _ALIASES.items():
            given[name] = agreed(**{each: getattr(self, each) for each in (name, alias)})
        is_penalised = given["repetition_penalty"] not in (None, 1)
        if is_penalised and self.repeat_last_n not in (None, NO_LIMIT):
            detail = ", unless it is -1: a penalty counts the whole context"
            raise unsupported("repeat_last_n", detail)
        return SamplingParams.parse(
            max_tokens=max_tokens,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            logit_bias=self.logit_bias,
            **{name: value for name, value in given.items() if value is not None},
        )
