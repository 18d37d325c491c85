"""POST /v1/completions"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from backends.contract.errors import RequestError
from backends.contract.output import Delta, TokenInfo
from backends.contract.request import GenerationRequest, Prompt
from backends.contract.sampling import NO_LIMIT
from gateway.config.schema import Limits
from gateway.dialects.limits import check_top_logprobs
from gateway.dialects.openai import logprobs
from gateway.dialects.openai.choices import ChoicesEncoder
from gateway.dialects.openai.generation import GenerationBody
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.http.documents import Json
from gateway.http.fields import Integer, unsupported
from gateway.serving.job import Job
from gateway.serving.progress import Progress

DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody):
    refused_unless = {
        **GenerationBody.refused_unless,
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
        request = self._base_request(prompts_in(self.prompt), limits)
        is_unlimited = self._max_tokens() == NO_LIMIT
        return replace(
            request,
            default_max_tokens=None if is_unlimited else DEFAULT_MAX_TOKENS,
            add_special_tokens=self.add_special_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self._prompt_alternatives(),
            return_prompt=self.echo,
            suffix=self.suffix,
        )

    def _prompt_alternatives(self) -> int | None:
        """Return how many alternatives the prompt's tokens need. An echo is scored too."""
        if not self.echo or self.logprobs is None:
            return self.prompt_logprobs
        return max(self.logprobs, self.prompt_logprobs or 0)


def prompts_in(given: str | list[Any]) -> list[Prompt]:
    """Read the field `prompt`, which may have one prompt or several."""
    if isinstance(given, str):
        return [given]
    is_batch = bool(given) and isinstance(given[0], str | list)
    if not is_batch:
        return [given]
    if not all(isinstance(prompt, str | list) for prompt in given):
        message = "prompt must be text, a list of token ids, or a list of either"
        raise RequestError(message, param="prompt")
    return given


def parse_completion(body: CompletionBody, context: ParseContext) -> ParsedRequest:
    request = body.to_request(context.limits)
    encoder = CompletionEncoder(body, request.choices, context.progress)
    return ParsedRequest(Job(body.model, [request]), encoder, body.stream, body.session_id)


class CompletionEncoder(ChoicesEncoder):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    no_text = {"text": ""}
    body: CompletionBody

    def __init__(self, body: CompletionBody, choices: int, progress: Progress) -> None:
        super().__init__(body, choices, progress)
        # By choice. The offsets of its generated tokens come after the echo.
        self._echo_lengths: dict[int, int] = {}

    def whole_choice(self, choice: Delta) -> Json:
        body = self.body
        text = choice.text
        echoed: list[TokenInfo] = []
        if body.echo and choice.prompt:
            self._echo_lengths[choice.index] = len(choice.prompt.text)
            text = choice.prompt.text + text
            echoed = choice.prompt.tokens
        fields: Json = {
            "index": choice.index,
            "text": text,
            "logprobs": None if body.logprobs is None else self._logprobs(choice, echoed),
            "finish_reason": choice.finish_reason,
        }
        if choice.prompt and body.prompt_logprobs is not None:
            scores = logprobs.prompt_logprobs(choice.prompt, body.prompt_logprobs)
            fields["prompt_logprobs"] = scores
        return fields | self.vllm_fields(choice) | self.prompt_id_fields(choice)

    def streamed_choice(self, delta: Delta) -> Json | None:
        shows_tokens = self.body.logprobs is not None or self.body.shows_token_ids
        if delta.text or delta.finish_reason or delta.prompt or (delta.tokens and shows_tokens):
            return self.whole_choice(delta)
        return None

    def _logprobs(self, choice: Delta, echoed: list[TokenInfo]) -> Json:
        # `prompt_logprobs` may have asked for more alternatives.
        echoed = [replace(token, top=token.top[: self.body.logprobs]) for token in echoed]
        echo_length = self._echo_lengths.get(choice.index, 0)
        as_ids = self.body.return_tokens_as_token_ids
        return logprobs.completion_logprobs(echoed, choice.tokens, echo_length, as_ids)
