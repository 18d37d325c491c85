"""POST /generate, as SGLang defines it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from backends.contract.output import Delta, join_deltas
from backends.contract.request import GenerationRequest
from backends.contract.sender import IgnoredFields
from backends.contract.sglang import (
    DEFAULT_MAX_NEW_TOKENS,
    SglangArguments,
    sglang_prompts,
    sglang_result,
)
from gateway.config.schema import Limits
from gateway.dialects.limits import check_limits, check_top_logprobs
from gateway.dialects.reply import Reply
from gateway.http.fields import Integer, WireModel, check_at_most
from gateway.serving.call import Call

_EVERY_TOKEN_UP_TO, _GROWTH = 2048, 1 + 1 / 16


class GenerateBody(WireModel):
    refused = {
        "input_embeds": (),
        "image_data": ([],),
        "audio_data": ([],),
        "video_data": ([],),
        "lora_request": (),
        "lora_path": ("", []),
        "custom_logit_processor": (),
        "session_params": (),
        "return_hidden_states": (False,),
    }
    hints = {"priority": (0,), "rid": (), "log_metrics": (True,)}

    model: str | None = None
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any] | None] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: Integer | list[Integer | None] | None = None
    top_logprobs_num: Integer | list[Integer | None] | None = None
    token_ids_logprob: list[Any] | None = None
    return_text_in_logprobs: bool = True
    stream: bool = False

    def to_requests(
        self, limits: Limits, ignored: IgnoredFields
    ) -> tuple[list[GenerationRequest], bool]:
        """The requests, and whether the reply is a list."""
        prompts, batched = sglang_prompts(self.text, self.input_ids)
        check_at_most(len(prompts), limits.choices, "prompts", "text", "choices")
        requests = SglangArguments(
            prompts,
            self.sampling_params,
            self.return_logprob,
            self.logprob_start_len,
            self.top_logprobs_num,
            self.token_ids_logprob,
        ).requests(DEFAULT_MAX_NEW_TOKENS, ignored)
        for request in requests:
            top = request.logprobs or 0
            check_top_logprobs("top_logprobs_num", top, limits)
        check_limits(requests, limits)
        return requests, batched or requests[0].n > 1


@dataclass
class _Choice:
    deltas: list[Delta] = field(default_factory=list)
    weight: int = 0
    weight_sent: int = 0


class GenerateReply(Reply):
    keeps_deltas = True
    varying_keys = ("id", "cached_tokens")

    def __init__(self, call: Call, body: GenerateBody, limits: Limits) -> None:
        requests, self._as_list = body.to_requests(limits, call.ignored)
        super().__init__(call, requests, model=body.model, streams=body.stream)
        self._so_far = defaultdict[int, _Choice](_Choice)
        self._with_text = body.return_text_in_logprobs
        self._request_of = [each for each in requests for _ in range(each.choices)]

    def whole(self, choices: list[Delta]) -> Any:
        results = [self._result(choice) for choice in choices]
        return results if self._as_list else results[0]

    def events(self, delta: Delta) -> Iterator[dict[str, Any]]:
        choice = self._so_far[delta.index]
        own = super().weight(delta, delta.scores)
        is_due = self._is_due(delta, own)
        choice.deltas.append(delta)
        choice.weight += own
        if is_due:
            choice.deltas, choice.weight_sent = [join_deltas(choice.deltas)], choice.weight
            yield self._result(choice.deltas[0]) | {"index": delta.index}

    def weight(self, delta: Delta, scores: int) -> int:
        own = super().weight(delta, scores)
        return own + self._so_far[delta.index].weight * self._is_due(delta, own)

    def _is_due(self, delta: Delta, own_weight: int) -> bool:
        """SGLang's events each repeat all that came before. So that a stream's cost stays in
        proportion to its result, a long one has an event only when it has grown by a share."""
        choice = self._so_far[delta.index]
        weight = choice.weight + own_weight
        has_grown = weight >= choice.weight_sent * _GROWTH
        return weight <= _EVERY_TOKEN_UP_TO or has_grown or bool(delta.finish_reason)

    def _result(self, choice: Delta) -> dict[str, Any]:
        result = sglang_result(self._request_of[choice.index], choice, with_text=self._with_text)
        result["meta_info"] |= self.call.provenance()
        return result
