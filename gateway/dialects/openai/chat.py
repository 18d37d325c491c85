"""POST /v1/chat/completions"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, Literal

from pydantic import Field

from backends.contract.checks import check_number
from backends.contract.errors import RequestError
from backends.contract.output import Delta, ToolCall
from backends.contract.request import Chat, GenerationRequest
from gateway.config.schema import Limits
from gateway.dialects.openai import logprobs
from gateway.dialects.openai.generation import GenerationBody
from gateway.dialects.openai.messages import MESSAGE_COUNT, Message, media_in
from gateway.dialects.openai.reply import ChoicesReply, Json
from gateway.dialects.openai.tools import Reasoning, ThinkingSwitch, Tool, ToolChoice, to_tools
from gateway.http.fields import Integer
from gateway.serving.call import Call


class ChatBody(GenerationBody):
    refused = {
        **GenerationBody.refused,
        "include_reasoning": (True,),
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
    counted = {**GenerationBody.counted, **MESSAGE_COUNT, "tools": ("tools", "tools")}

    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Integer | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    thinking: ThinkingSwitch | None = None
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
        check_number("top_logprobs", top, 0, limits.top_logprobs, whole=True)
        if top and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self._request([self._chat()], limits, logprobs=top if self.logprobs else None)

    def _chat(self) -> Chat:
        opens_turn = self.add_generation_prompt
        effort = self.reasoning_effort or (self.reasoning.effort if self.reasoning else None)
        switches = {
            False if effort == "none" else None,
            self.reasoning.enabled if self.reasoning else None,
            self.thinking.type == "enabled" if self.thinking else None,
        } - {None}
        if len(switches) > 1:
            raise RequestError("thinking is switched both on and off", param="reasoning")
        return Chat(
            [message.plain() for message in self.messages],
            self.chat_template_kwargs,
            not self.continue_final_message if opens_turn is None else opens_turn,
            self.continue_final_message,
            tools=to_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            thinking=next(iter(switches), None),
            reasoning_effort=None if effort == "none" else effort,
            truncate=None if self.truncation is None else self.truncation == "auto",
        )


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, call: Call, body: GenerationBody, limits: Limits) -> None:
        super().__init__(call, body, limits)
        self._introduced: set[int] = set()

    def whole_choice(self, choice: Delta) -> Json:
        content = None if choice.tool_calls and not choice.text else choice.text
        message: Json = {"role": "assistant", "content": content, "refusal": None} | _parts(choice)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._choice(choice) | {"message": message}

    def streamed_choice(self, delta: Delta) -> Json | None:
        change = _parts(delta)
        if delta.index not in self._introduced:
            self._introduced.add(delta.index)
            change = {"role": "assistant", "content": ""} | change
        if not (change or delta.finish_reason or (delta.tokens and self.body.logprobs)):
            return None
        return self._choice(delta) | {"delta": change}

    def _choice(self, delta: Delta) -> Json:
        as_ids = self.body.return_tokens_as_token_ids
        scores = logprobs.chat_logprobs(delta.tokens, as_ids) if self.body.logprobs else None
        return {"index": delta.index, "logprobs": scores, "finish_reason": delta.finish_reason}

    def about_prompt(self, delta: Delta) -> Json:
        fields: Json = {"context": asdict(delta.context)} if delta.context else {}
        if delta.prompt and (count := self.body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(delta.prompt, count)
        return fields


def _parts(delta: Delta) -> Json:
    """Only the keys that have a value: some clients fail on a null."""
    parts = {
        "content": delta.text,
        "reasoning": delta.reasoning,
        "reasoning_content": delta.reasoning,
        "tool_calls": [_call(call) for call in delta.tool_calls],
    }
    return {key: value for key, value in parts.items() if value}


def _call(call: ToolCall) -> Json:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
