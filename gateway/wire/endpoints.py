"""Which body and reply belong to which generating route."""

from __future__ import annotations

from typing import Any

from gateway.call import Call
from gateway.config.schema import Limits
from gateway.wire.chat import ChatBody, ChatReply
from gateway.wire.completions import CompletionBody, CompletionReply
from gateway.wire.fields import UnknownFields, parse
from gateway.wire.reply import Reply

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def make_reply(
    call: Call, route: str, document: dict[str, Any], limits: Limits, unknown: UnknownFields
) -> Reply:
    if route == CHAT:
        chat = parse(ChatBody, document, unknown)
        return ChatReply(call, chat, chat.to_request(limits))
    completion = parse(CompletionBody, document, unknown)
    return CompletionReply(call, completion, completion.to_request(limits))
