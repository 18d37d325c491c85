"""POST /generate, as SGLang defines it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from backends.contract.output import Delta, join_deltas
from backends.contract.request import GenerationRequest
from backends.contract.sglang import (
    DEFAULT_MAX_NEW_TOKENS,
    SglangArguments,
    sglang_prompts,
    sglang_result,
)
from gateway.config.schema import Limits
from gateway.dialects.encoder import Encoder
from gateway.dialects.limits import check_limits, check_top_logprobs
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.http.fields import Integer, WireModel, check_at_most
from gateway.serving.job import Job
from gateway.serving.progress import Progress

# Each event repeats all that came before. So that a stream's size stays in proportion to its
# result, a choice with more tokens and logprobs than this has an event only when it has grown.
_EVERY_TOKEN_UP_TO = 2048
_GROWTH = 1 + 1 / 16


class GenerateBody(WireModel):
    refused_unless = {
        "input_embeds": (),
        "image_data": ([],),
        "audio_data": ([],),
        "video_data": ([],),
        "lora_request": (),
        "custom_logit_processor": (),
        "session_params": (),
        "return_hidden_states": (False,),
    }
    reported_unless = {"priority": (0,), "rid": (), "log_metrics": (True,)}

    model: str | None = None
    # An adapter's name, in place of `model`.
    lora_path: str | None = None
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any] | None] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: Integer | list[Integer | None] | None = None
    top_logprobs_num: Integer | list[Integer | None] | None = None
    token_ids_logprob: list[Any] | None = None
    return_text_in_logprobs: bool = True
    stream: bool = False


def parse_generate(body: GenerateBody, context: ParseContext) -> ParsedRequest:
    limits = context.limits
    prompts, is_batch = sglang_prompts(body.text, body.input_ids)
    check_at_most(len(prompts), limits.choices, "prompts", "text", "choices")
    arguments = SglangArguments(
        prompts,
        body.sampling_params,
        body.return_logprob,
        body.logprob_start_len,
        body.top_logprobs_num,
        body.token_ids_logprob,
    )
    requests = arguments.requests(DEFAULT_MAX_NEW_TOKENS, context.ignored)
    for request in requests:
        _check_lists(request, limits)
    check_limits(requests, limits)
    encoder = GenerateEncoder(
        requests,
        context.progress,
        as_list=is_batch or requests[0].n > 1,
        with_text=body.return_text_in_logprobs,
    )
    return ParsedRequest(Job(body.lora_path or body.model, requests), encoder, body.stream)


def _check_lists(request: GenerationRequest, limits: Limits) -> None:
    """Check the lengths that other APIs' bodies list as `counted`. Here each prompt has its own."""
    check_top_logprobs("top_logprobs_num", request.logprobs or 0, limits)
    sampling = request.sampling
    check_at_most(len(sampling.stop), limits.stop_strings, "stop strings", "stop", "stop_strings")
    for name, ids in (
        ("logit_bias", sampling.logit_bias),
        ("stop_token_ids", sampling.stop_token_ids),
        ("token_ids_logprob", request.probe_ids),
    ):
        check_at_most(len(ids), limits.bias_entries, f"entries in {name}", name, "bias_entries")


@dataclass
class _StreamedChoice:
    deltas: list[Delta] = field(default_factory=list)
    # In tokens and logprobs: all so far, and those of its last event.
    length: int = 0
    length_sent: int = 0


class GenerateEncoder(Encoder):
    varying_keys = ("id", "cached_tokens")

    def __init__(
        self,
        requests: list[GenerationRequest],
        progress: Progress,
        *,
        as_list: bool,
        with_text: bool,
    ) -> None:
        super().__init__(progress)
        self._request_of_choice = [request for request in requests for _ in range(request.choices)]
        self._as_list = as_list
        self._with_text = with_text
        self._choices: defaultdict[int, _StreamedChoice] = defaultdict(_StreamedChoice)

    def whole(self, choices: list[Delta]) -> Any:
        results = [self._result(choice) for choice in choices]
        return results if self._as_list else results[0]

    def events(self, delta: Delta) -> Iterator[dict[str, Any]]:
        choice = self._choices[delta.index]
        choice.deltas.append(delta)
        choice.length += len(delta.tokens) + delta.scores
        is_short = choice.length <= _EVERY_TOKEN_UP_TO
        has_grown = choice.length >= choice.length_sent * _GROWTH
        if is_short or has_grown or delta.finish_reason:
            so_far = join_deltas(choice.deltas)
            choice.deltas = [so_far]
            choice.length_sent = choice.length
            yield self._result(so_far) | {"index": delta.index}

    def _result(self, choice: Delta) -> dict[str, Any]:
        request = self._request_of_choice[choice.index]
        result = sglang_result(request, choice, with_text=self._with_text, for_json=True)
        result["meta_info"] |= self.progress.model_fields()
        return result
