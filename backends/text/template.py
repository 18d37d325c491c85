"""Renders a conversation with the model's own chat template."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from backends.errors import RequestError, one_line
from backends.request import Chat
from backends.text.control_tokens import ControlTokenGuard
from backends.text.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> None:
        self._pretrained, self._defaults = tokenizer.pretrained, defaults
        self.guard = ControlTokenGuard(tokenizer)
        # These would reach transformers' own arguments, among them the template itself.
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}

    def render(self, chat: Chat) -> str:
        """The prompt, still carrying the guard's marks."""
        if not self._pretrained.chat_template:
            raise RequestError("this model has no chat template; use /v1/completions")
        if reserved := self._reserved & chat.template_kwargs.keys():
            message = f"chat_template_kwargs may not set {min(reserved)}"
            raise RequestError(message, param="chat_template_kwargs")
        messages = [_plain_message(message) for message in chat.messages]
        try:
            rendered = self._pretrained.apply_chat_template(
                self.guard.protect(messages),
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **{**self._defaults, **self.guard.protect(chat.template_kwargs)},
            )
        except Exception as error:
            cause = self.guard.restore(one_line(error))[:300]
            message = f"the model's chat template refused the messages: {cause}"
            raise RequestError(message, param="messages") from error
        return str(rendered)


def _plain_message(message: Mapping[str, Any]) -> dict[str, Any]:
    content = message.get("content") or ""
    if not isinstance(content, str):
        if other := {part.get("type") for part in content} - {"text"}:
            kind = other.pop()
            raise RequestError(f"this model takes text only, not {kind!r:.40}", param="messages")
        content = "\n".join(part["text"] for part in content)
    role = "system" if message["role"] == "developer" else message["role"]
    return {**message, "role": role, "content": content}
