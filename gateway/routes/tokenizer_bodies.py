"""POST /tokenize and POST /detokenize, as vLLM defines them."""

from __future__ import annotations

from typing import Any

from gateway.dialects.openai.messages import Message
from gateway.http.fields import Integer, WireModel


class TokenizeBody(WireModel):
    refused = {"chat_template": (), "tools": ([],), "continue_final_message": (False,)}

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
