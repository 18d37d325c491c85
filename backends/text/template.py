"""Renders a conversation with the model's own chat template."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

from backends.errors import RequestError, one_line
from backends.request import Chat
from backends.structured.generic_tools import as_plain_turns
from backends.structured.parser import THINK_CLOSE, THINK_OPEN, ReplyShape, Thinking
from backends.structured.tool_formats import HERMES, MISTRAL, detect_format
from backends.text.control_tokens import ControlTokenGuard
from backends.text.tokenizer import Tokenizer

_SWITCH = "enable_thinking"


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._pretrained, self._defaults = tokenizer.pretrained, defaults
        self.guard = ControlTokenGuard(tokenizer)
        named = self._pretrained.chat_template or ""
        self._source = "\n".join(named.values()) if isinstance(named, dict) else named
        self._tool_format = detect_format(self._source)
        self._thinks = THINK_OPEN in self._source or THINK_CLOSE in self._source
        # These would reach transformers' own arguments, among them the template itself.
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}

    def render(self, chat: Chat) -> str:
        """The prompt, still carrying the guard's marks."""
        if not self._source:
            raise RequestError("this model has no chat template; use /v1/completions")
        variables = self._variables(chat)
        try:
            messages, tools = self._turns(chat)
            rendered: str = self._pretrained.apply_chat_template(
                self.guard.protect(messages),
                tools=self.guard.protect(tools) or None,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **variables,
            )
        except RequestError:
            raise
        except Exception as error:
            cause = self.guard.restore(one_line(error))[:300]
            message = f"the model's chat template refused the messages: {cause}"
            raise RequestError(message, param="messages") from error
        switched_off = self._thinks and variables.get(_SWITCH) is False
        if switched_off and chat.add_generation_prompt and not _ends_with(rendered, THINK_CLOSE):
            # The template has no switch of its own; an empty block does the same.
            opening = "" if _ends_with(rendered, THINK_OPEN) else THINK_OPEN + "\n"
            return f"{rendered}{opening}\n{THINK_CLOSE}\n\n"
        return rendered

    def reply_shape(self, chat: Chat, rendered: str) -> ReplyShape:
        thinking = Thinking.NEVER
        if self._thinks and _ends_with(rendered, THINK_OPEN):
            thinking = Thinking.OPEN
        elif self._thinks and chat.add_generation_prompt and not _ends_with(rendered, THINK_CLOSE):
            thinking = Thinking.MAY_OPEN
        if not chat.tools:
            return ReplyShape(thinking)
        names = tuple(function["name"] for function in chat.tools.callable)
        return ReplyShape(thinking, self._tool_format or HERMES, names)

    def _variables(self, chat: Chat) -> dict[str, Any]:
        if reserved := self._reserved & chat.template_kwargs.keys():
            message = f"chat_template_kwargs may not set {min(reserved)}"
            raise RequestError(message, param="chat_template_kwargs")
        variables = {**self._defaults, **self.guard.protect(chat.template_kwargs)}
        if chat.thinking and not self._thinks:
            raise RequestError("this model's template has no thinking to enable", param="reasoning")
        if chat.thinking is not None:
            variables[_SWITCH] = chat.thinking
        if chat.reasoning_effort:
            if "reasoning_effort" not in self._source:
                message = (
                    'this model has no levels of reasoning_effort; only "none" can be honoured'
                )
                raise RequestError(message, param="reasoning_effort")
            variables["reasoning_effort"] = chat.reasoning_effort
        return variables

    def _turns(self, chat: Chat) -> tuple[list[dict[str, Any]], list[Mapping[str, Any]]]:
        messages = [self._message(message) for message in chat.messages]
        tools = list(chat.tools.definitions) if chat.tools else []
        return (messages, tools) if self._tool_format else (as_plain_turns(messages, tools), [])

    def _message(self, given: Mapping[str, Any]) -> dict[str, Any]:
        message = {**given, "content": _text(given.get("content") or "")}
        if message["role"] == "developer" and "developer" not in self._source:
            message["role"] = "system"
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        if "tool_call_id" in message:
            message["tool_call_id"] = self._call_id(message["tool_call_id"])
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [
                {
                    **call,
                    "id": self._call_id(call.get("id", "")),
                    "function": _decoded(call["function"]),
                }
                for call in calls
            ]
        return message

    def _call_id(self, given: str) -> str:
        """Mistral's templates insist on nine letters or digits."""
        if self._tool_format is not MISTRAL or re.fullmatch(r"[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]


def _ends_with(text: str, tag: str) -> bool:
    return text.rstrip().endswith(tag)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if other := {part.get("type") for part in content} - {"text"}:
        raise RequestError(f"this model takes text only, not {other.pop()!r:.40}", param="messages")
    return "\n".join(part["text"] for part in content)


def _decoded(function: Mapping[str, Any]) -> dict[str, Any]:
    """Templates take arguments as an object; the API carries them as JSON text."""
    arguments = function.get("arguments") or {}
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)  # type: ignore[arg-type]
    return {**function, "arguments": arguments}
