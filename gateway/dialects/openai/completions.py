"""POST /v1/completions"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest, Prompt
from gateway.config.schema import Limits
from gateway.dialects.limits import check_top_logprobs
from gateway.dialects.openai import logprobs
from gateway.dialects.openai.generation import GenerationBody
from gateway.dialects.openai.reply import ChoicesReply
from gateway.dialects.reply import Json
from gateway.http.fields import Integer, unsupported
from gateway.serving.call import Call

DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody):
    refused = {
        **GenerationBody.refused,
        "chat_template_kwargs": ({},),
        "truncation": ("disabled",),
        "tools": ([],),
    }

    prompt: str | list[Any]
    suffix: str = ""
    echo: bool = False
    logprobs: Integer | None = None
    best_of: Integer | None = None
    add_special_tokens: bool = True

    def to_request(self, limits: Limits) -> GenerationRequest:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", ", unless it equals n")
        if self.logprobs is not None:
            check_top_logprobs("logprobs", self.logprobs, limits)
        counts = [self.prompt_logprobs, self.logprobs if self.echo else None]
        return self._request(
            self._prompts(),
            limits,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            add_special_tokens=self.add_special_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=max((count for count in counts if count is not None), default=None),
            return_prompt=self.echo,
            suffix=self.suffix,
        )

    def _prompts(self) -> list[Prompt]:
        prompt = self.prompt
        if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], str | list):
            return [prompt]
        if not all(isinstance(each, str | list) for each in prompt):
            message = "prompt must be text, a list of token ids, or a list of either"
            raise RequestError(message, param="prompt")
        return prompt


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    empty_piece = {"text": ""}
    body: CompletionBody

    def __init__(self, call: Call, body: GenerationBody, limits: Limits) -> None:
        super().__init__(call, body, limits)
        self._echo_lengths: dict[int, int] = {}

    def whole_choice(self, choice: Delta) -> Json:
        body, echo = self.body, choice.prompt if self.body.echo else None
        if echo:
            self._echo_lengths[choice.index] = len(echo.text)
        result: Json = {
            "index": choice.index,
            "text": echo.text + choice.text if echo else choice.text,
            "logprobs": None,
            "finish_reason": choice.finish_reason,
        }
        if body.logprobs is not None:
            echoed = [replace(t, top=t.top[: body.logprobs]) for t in echo.tokens] if echo else []
            shift = self._echo_lengths.get(choice.index, 0)
            result["logprobs"] = logprobs.completion_logprobs(
                echoed, choice.tokens, shift, body.return_tokens_as_token_ids
            )
        if choice.prompt and body.prompt_logprobs is not None:
            result["prompt_logprobs"] = logprobs.prompt_logprobs(
                choice.prompt, body.prompt_logprobs
            )
        return result | self.vllm_fields(choice) | self.prompt_token_ids(choice)

    def streamed_choice(self, delta: Delta) -> Json | None:
        scored = delta.tokens and (self.body.logprobs is not None or self.body.shows_token_ids)
        shows = delta.text or delta.finish_reason or delta.prompt or scored
        return self.whole_choice(delta) if shows else None
