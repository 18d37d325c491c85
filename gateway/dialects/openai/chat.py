"""POST /v1/chat/completions"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any, Literal

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.output import Delta, ToolCall
from backends.contract.request import GenerationRequest
from gateway.config.schema import Limits
from gateway.dialects.limits import check_top_logprobs
from gateway.dialects.openai import logprobs
from gateway.dialects.openai.generation import GenerationBody
from gateway.dialects.openai.messages import ConversationFields, Message, media_in
from gateway.dialects.openai.reply import ChoicesReply
from gateway.dialects.reply import Json
from gateway.http.fields import Integer
from gateway.serving.call import Call


class ChatBody(GenerationBody, ConversationFields):
    refused = {
        **GenerationBody.refused,
        "functions": ([],),
        "function_call": ("none",),
        "audio": (),
        "modalities": (["text"],),
        "store": (False,),
        "web_search_options": (),
        "moderation": (),
        "chat_template": (),
        "documents": ([],),
        "best_of": (1,),
        "echo": (False,),
        "add_special_tokens": (False,),
    }
    hints = {
        **GenerationBody.hints,
        "prediction": (),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "cache_control": (),
        "prompt_cache_retention": ("in_memory", "in-memory"),
        "prompt_cache_options": ({},),
    }
    counted = {**GenerationBody.counted, **ConversationFields.counted}

    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Integer | None = None
    truncation: Literal["auto", "disabled"] | None = None
    # Labels for the caller's own records, which ask nothing of the reply.
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @classmethod
    def media_in(cls, document: dict[str, Any]) -> Iterable[str]:
        return media_in(document.get("messages"))

    def to_request(self, limits: Limits) -> GenerationRequest:
        top = self.top_logprobs or 0
        check_top_logprobs("top_logprobs", top, limits)
        if top and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        truncate = None if self.truncation is None else self.truncation == "auto"
        chat = replace(self.chat(self.messages), truncate=truncate)
        return self._request([chat], limits, logprobs=top if self.logprobs else None)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    empty_piece = {"delta": {}}
    body: ChatBody

    def __init__(self, call: Call, body: GenerationBody, limits: Limits) -> None:
        super().__init__(call, body, limits)
        self._introduced: set[int] = set()

    def whole_choice(self, choice: Delta) -> Json:
        content = None if choice.tool_calls and not choice.text else choice.text
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        message |= self._parts(choice)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._choice(choice) | {"message": message}

    def streamed_choice(self, delta: Delta) -> Json | None:
        change = self._parts(delta)
        if delta.index not in self._introduced:
            self._introduced.add(delta.index)
            change = {"role": "assistant", "content": ""} | change
        shows_tokens = self.body.logprobs or self.body.shows_token_ids
        if not (change or delta.finish_reason or (delta.tokens and shows_tokens)):
            return None
        return self._choice(delta) | {"delta": change}

    def _choice(self, delta: Delta) -> Json:
        as_ids = self.body.return_tokens_as_token_ids
        scores = logprobs.chat_logprobs(delta.tokens, as_ids) if self.body.logprobs else None
        choice = {"index": delta.index, "logprobs": scores, "finish_reason": delta.finish_reason}
        return choice | self.vllm_fields(delta)

    def about_prompt(self, delta: Delta) -> Json:
        fields: Json = {"context": asdict(delta.context)} if delta.context else {}
        if delta.prompt and (count := self.body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(delta.prompt, count)
        return fields | self.prompt_token_ids(delta)

    def _parts(self, delta: Delta) -> Json:
        """Only the keys that have a value: some clients fail on a null."""
        reasoning = delta.reasoning if self.body.shows_reasoning else ""
        parts = {
            "content": delta.text,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "tool_calls": [_call(call) for call in delta.tool_calls],
        }
        return {key: value for key, value in parts.items() if value}


def _call(call: ToolCall) -> Json:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
