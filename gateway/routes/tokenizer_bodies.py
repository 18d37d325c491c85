"""POST /tokenize and POST /detokenize, as vLLM defines them."""

from __future__ import annotations

from typing import Any

from gateway.dialects.openai.messages import MESSAGE_COUNT, Message
from gateway.http.fields import Integer, WireModel


class TokenizeBody(WireModel):
    refused = {"chat_template": (), "tools": ([],), "continue_final_message": (False,)}
    counted = MESSAGE_COUNT

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    return_token_strs: bool = False


class DetokenizeBody(WireModel):
    model: str | None = None
    tokens: list[Integer]
