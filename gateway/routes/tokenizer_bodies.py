"""POST /tokenize and POST /detokenize, as vLLM and llama-server define them."""

from __future__ import annotations

from pydantic import Field

from gateway.dialects.openai.messages import ConversationFields, Message
from gateway.http.fields import Integer, WireModel, agreed


class TokenizeBody(ConversationFields):
    refused_unless = {"chat_template": (), "parse_special": (True,)}

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    # llama-server's.
    content: str | None = Field(
        None, description="As `prompt`, but adds no special tokens unasked."
    )
    add_special: bool | None = Field(None, description="The same as `add_special_tokens`.")
    with_pieces: bool = Field(False, description="Give each token as its `id` and its `piece`.")

    def adds_special_tokens(self) -> bool:
        asked = agreed(add_special_tokens=self.add_special_tokens, add_special=self.add_special)
        return self.content is None if asked is None else asked


class DetokenizeBody(WireModel):
    model: str | None = None
    tokens: list[Integer]
