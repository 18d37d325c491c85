"""POST /generate, as SGLang defines it."""

from __future__ import annotations

from typing import Any

from backends.contract.checks import check_number
from backends.contract.request import GenerationRequest
from backends.contract.sglang import DEFAULT_MAX_NEW_TOKENS, SglangArguments, sglang_prompts
from gateway.config.schema import Limits
from gateway.dialects.openai.generation import check_at_most, check_limits
from gateway.http.fields import Integer, WireModel


class GenerateBody(WireModel):
    refused = {
        "input_embeds": (),
        "image_data": (),
        "audio_data": (),
        "video_data": (),
        "lora_path": (),
        "custom_logit_processor": (),
        "session_params": (),
        "return_hidden_states": (False,),
    }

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

    def to_requests(self, limits: Limits) -> tuple[list[GenerationRequest], bool]:
        """The requests, and whether the reply is a list."""
        prompts, batched = sglang_prompts(self.text, self.input_ids)
        check_at_most(len(prompts), limits.choices, "prompts", "text")
        requests = SglangArguments(
            prompts,
            self.sampling_params,
            self.return_logprob,
            self.logprob_start_len,
            self.top_logprobs_num,
            self.token_ids_logprob,
        ).requests(DEFAULT_MAX_NEW_TOKENS)
        for request in requests:
            top = request.logprobs or 0
            check_number("top_logprobs_num", top, 0, limits.top_logprobs, whole=True)
        check_limits(requests, limits)
        return requests, batched or requests[0].n > 1
