"""The fields that chat and completion requests share."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from backends.contract.checks import check_number
from backends.contract.errors import RequestError
from backends.contract.request import Constraint, GenerationRequest, Prompt
from backends.contract.sampling import TUNING_FIELDS, SamplingParams
from gateway.config.schema import Limits
from gateway.dialects.limits import check_limits
from gateway.dialects.openai.tools import ResponseFormat, StructuredOutputs
from gateway.http.fields import Integer, WireModel

_PASSED_ON = (
    *TUNING_FIELDS,
    "seed",
    "min_tokens",
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
)


class StreamOptions(WireModel):
    refused = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(WireModel):
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "grammar": ("",),
        "json_schema": (),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "typical_p": (1,),
        "repeat_penalty": (1,),
        "mirostat": (0,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "logits_processors": ([],),
        "truncate_prompt_tokens": (),
        "prompt_embeds": (),
        "priority": (0,),
        "return_token_ids": (False,),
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
    min_tokens: Integer = 0
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logit_bias: dict[str, float] = {}
    prompt_logprobs: Integer | None = None
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str = ""
    session_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    @abc.abstractmethod
    def to_request(self, limits: Limits) -> GenerationRequest: ...

    def _request(self, prompts: Sequence[Prompt], limits: Limits, **more: Any) -> GenerationRequest:
        if self.prompt_logprobs is not None:
            check_number(
                "prompt_logprobs", self.prompt_logprobs, 0, limits.top_logprobs, whole=True
            )
        more.setdefault("prompt_logprobs", self.prompt_logprobs)
        more["needs_token_ids"] = (
            self.return_tokens_as_token_ids or self.prompt_logprobs is not None
        )
        shapes = (self.response_format, self.structured_outputs)
        more["constraint"] = Constraint.only([c for s in shapes if s for c in s.constraints()])
        request = GenerationRequest(
            prompts, self._sampling(), self.n, cache_salt=self.cache_salt, **more
        )
        check_limits([request], limits)
        return request

    def _sampling(self) -> SamplingParams:
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise RequestError("max_tokens and max_completion_tokens disagree", param="max_tokens")
        if self.max_completion_tokens is not None:
            name = "max_completion_tokens"
            check_number(name, self.max_completion_tokens, 0, 2**31 - 1, whole=True)
        return SamplingParams.parse(
            max_tokens=next(iter(lengths), None),
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            logit_bias=self.logit_bias,
            **{name: getattr(self, name) for name in _PASSED_ON},
        )
