"""Which body and reply belong to which generating route."""

from __future__ import annotations

from typing import Any

from gateway.config.schema import Limits
from gateway.dialects.openai.chat import ChatBody, ChatReply
from gateway.dialects.openai.completions import CompletionBody, CompletionReply
from gateway.dialects.openai.reply import Reply
from gateway.http.fields import UnknownFields, parse
from gateway.serving.call import Call

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def make_reply(
    call: Call, route: str, document: dict[str, Any], limits: Limits, unknown: UnknownFields
) -> Reply:
    if route == CHAT:
        chat = parse(ChatBody, document, unknown)
        return ChatReply(call, chat, chat.to_request(limits))
    completion = parse(CompletionBody, document, unknown)
    return CompletionReply(call, completion, completion.to_request(limits))
