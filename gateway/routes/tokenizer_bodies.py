"""POST /tokenize and POST /detokenize, as vLLM defines them."""

from __future__ import annotations

from pydantic import Field

from gateway.dialects.openai.messages import ConversationFields, Message
from gateway.http.fields import Integer, WireModel


class TokenizeBody(ConversationFields):
    refused_unless = {"chat_template": ()}

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(WireModel):
    model: str | None = None
    tokens: list[Integer]
