"""POST /v1/chat/completions"""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any, Literal

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.output import Delta, ToolCall
from backends.contract.request import GenerationRequest
from gateway.config.schema import Limits
from gateway.dialects.limits import check_top_logprobs
from gateway.dialects.openai import logprobs
from gateway.dialects.openai.choices import ChoicesEncoder
from gateway.dialects.openai.generation import GenerationBody
from gateway.dialects.openai.messages import ATTACHMENTS, ConversationFields, Message
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.http.documents import Json
from gateway.http.fields import Integer
from gateway.serving.job import Job
from gateway.serving.progress import Progress


class ChatBody(GenerationBody, ConversationFields):
    refused_unless = {
        **GenerationBody.refused_unless,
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
    reported_unless = {
        **GenerationBody.reported_unless,
        "prediction": (),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "cache_control": (),
        "prompt_cache_retention": ("in_memory", "in-memory"),
        "prompt_cache_options": ({},),
    }
    counted = {**GenerationBody.counted, **ConversationFields.counted}
    attachments = ATTACHMENTS

    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Integer | None = None
    truncation: Literal["auto", "disabled"] | None = None
    # Labels for the client's own records, which ask nothing of the reply.
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def to_request(self, limits: Limits) -> GenerationRequest:
        top = self.top_logprobs or 0
        check_top_logprobs("top_logprobs", top, limits)
        if top and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        truncate = None if self.truncation is None else self.truncation == "auto"
        chat = replace(self.chat(self.messages), truncate=truncate)
        request = self._base_request([chat], limits)
        return replace(request, logprobs=top if self.logprobs else None)


def parse_chat(body: ChatBody, context: ParseContext) -> ParsedRequest:
    request = body.to_request(context.limits)
    encoder = ChatEncoder(body, request.choices, context.progress)
    return ParsedRequest(Job(body.model, [request]), encoder, body.stream, body.session_id)


class ChatEncoder(ChoicesEncoder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    no_text = {"delta": {}}
    body: ChatBody

    def __init__(self, body: ChatBody, choices: int, progress: Progress) -> None:
        super().__init__(body, choices, progress)
        # The choices whose role has been sent.
        self._started: set[int] = set()

    def whole_choice(self, choice: Delta) -> Json:
        content = None if choice.tool_calls and not choice.text else choice.text
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        message |= self._message_fields(choice)
        for tool_call in message.get("tool_calls", ()):
            del tool_call["index"]
        return self._choice_fields(choice) | {"message": message}

    def streamed_choice(self, delta: Delta) -> Json | None:
        change = self._message_fields(delta)
        if delta.index not in self._started:
            self._started.add(delta.index)
            change = {"role": "assistant", "content": ""} | change
        shows_tokens = self.body.logprobs or self.body.shows_token_ids
        if not (change or delta.finish_reason or (delta.tokens and shows_tokens)):
            return None
        return self._choice_fields(delta) | {"delta": change}

    def prompt_fields(self, delta: Delta) -> Json:
        fields: Json = {}
        if delta.context:
            fields["context"] = asdict(delta.context)
        alternatives = self.body.prompt_logprobs
        if delta.prompt and alternatives is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(delta.prompt, alternatives)
        return fields | self.prompt_id_fields(delta)

    def _choice_fields(self, delta: Delta) -> Json:
        as_ids = self.body.return_tokens_as_token_ids
        scores = logprobs.chat_logprobs(delta.tokens, as_ids) if self.body.logprobs else None
        choice = {"index": delta.index, "logprobs": scores, "finish_reason": delta.finish_reason}
        return choice | self.vllm_fields(delta)

    def _message_fields(self, delta: Delta) -> Json:
        """Return only the fields that have a value, since some clients fail on a null."""
        fields: Json = {}
        if delta.text:
            fields["content"] = delta.text
        if delta.reasoning and self.body.shows_reasoning:
            fields["reasoning"] = delta.reasoning
            fields["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            fields["tool_calls"] = [_tool_call(tool_call) for tool_call in delta.tool_calls]
        return fields


def _tool_call(tool_call: ToolCall) -> Json:
    if tool_call.id is None:
        return {"index": tool_call.index, "function": {"arguments": tool_call.arguments}}
    function = {"name": tool_call.name, "arguments": tool_call.arguments}
    return {"index": tool_call.index, "id": tool_call.id, "type": "function", "function": function}
