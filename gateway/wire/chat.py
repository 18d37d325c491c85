"""POST /v1/chat/completions"""

from __future__ import annotations

from typing import Any

from pydantic import Field

from backends.errors import RequestError
from backends.output import Delta
from backends.request import Chat, GenerationRequest
from backends.sampling import check_number
from gateway.call import Call
from gateway.config.schema import Limits
from gateway.wire import logprobs
from gateway.wire.fields import Integer
from gateway.wire.generation import GenerationBody, check_at_most
from gateway.wire.messages import Message
from gateway.wire.reply import Json, Reply


class ChatBody(GenerationBody):
    refused = {
        **GenerationBody.refused,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "reasoning_effort": (),
        "functions": ([],),
        "function_call": ("none",),
        "audio": (),
        "modalities": (["text"],),
        "prediction": (),
        "store": (False,),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "web_search_options": (),
        "moderation": (),
        "prompt_cache_retention": ("in_memory", "in-memory"),
        "prompt_cache_options": ({},),
        "chat_template": (),
        "documents": ([],),
        "best_of": (1,),
        "echo": (False,),
        "add_special_tokens": (False,),
    }

    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Integer | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    # Labels for the caller's own records, which ask nothing of the reply.
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def to_request(self, limits: Limits) -> GenerationRequest:
        check_at_most(len(self.messages), limits.messages, "messages", "messages")
        top = self.top_logprobs or 0
        check_number("top_logprobs", top, 0, limits.top_logprobs, whole=True)
        if top and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self._request([self._chat()], limits, logprobs=top if self.logprobs else None)

    def _chat(self) -> Chat:
        opens_turn = self.add_generation_prompt
        return Chat(
            [message.plain() for message in self.messages],
            self.chat_template_kwargs,
            not self.continue_final_message if opens_turn is None else opens_turn,
            self.continue_final_message,
        )


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, call: Call, body: GenerationBody, request: GenerationRequest) -> None:
        super().__init__(call, body, request)
        self._introduced: set[int] = set()

    def whole(self, choices: list[Delta]) -> Json:
        return super().whole(choices) | self._prompt_logprobs(choices[0])

    def whole_choice(self, choice: Delta) -> Json:
        message = {"role": "assistant", "content": choice.text, "refusal": None}
        return self._choice(choice) | {"message": message}

    def streamed_choice(self, delta: Delta) -> Json | None:
        change: Json = {"content": delta.text} if delta.text else {}
        if delta.index not in self._introduced:
            self._introduced.add(delta.index)
            change = {"role": "assistant", "content": ""} | change
        if not (change or delta.finish_reason or (delta.tokens and self.body.logprobs)):
            return None
        return self._choice(delta) | {"delta": change} | self._prompt_logprobs(delta)

    def _choice(self, delta: Delta) -> Json:
        as_ids = self.body.return_tokens_as_token_ids
        scores = logprobs.chat_logprobs(delta.tokens, as_ids) if self.body.logprobs else None
        return {"index": delta.index, "logprobs": scores, "finish_reason": delta.finish_reason}

    def _prompt_logprobs(self, delta: Delta) -> Json:
        if delta.prompt is None or (count := self.body.prompt_logprobs) is None:
            return {}
        return {"prompt_logprobs": logprobs.prompt_logprobs(delta.prompt, count)}
