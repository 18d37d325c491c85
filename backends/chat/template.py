"""Renders a conversation with the model's own chat template."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from backends.chat.formats.hermes import FORMAT as HERMES
from backends.chat.parser import THINK_CLOSE, THINK_OPEN, ReplyShape, Thinking
from backends.chat.parts import KIND_OF_PART
from backends.chat.plain_tools import as_plain_turns
from backends.chat.probe import find_tool_format
from backends.contract.checks import check_token_ids
from backends.contract.errors import RequestError, one_line
from backends.contract.json_text import parse_json_text
from backends.contract.request import Chat
from backends.text.control_tokens import ControlTokenGuard
from backends.text.tokenizer import Tokenizer

_SWITCH = "enable_thinking"
_TEXT_PARTS = ("text", "input_text", "output_text")


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        defaults: Mapping[str, Any],
        part_types: Mapping[str, str] | None = None,
    ) -> None:
        """A vision model has `part_types`: what its template calls an image and a video."""
        self.tokenizer, self._part_types = tokenizer, part_types or {}
        self._pretrained, self._defaults = tokenizer.pretrained, defaults
        self.guard = ControlTokenGuard(tokenizer)
        named = self._pretrained.chat_template or ""
        self._source = "\n".join(named.values()) if isinstance(named, dict) else named
        self._tool_format = find_tool_format(self._pretrained.apply_chat_template)
        self._thinks = THINK_OPEN in self._source or THINK_CLOSE in self._source
        # These would reach transformers' own arguments, among them the template itself.
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}

    def render(self, chat: Chat, *, with_media: bool = False) -> str:
        """The prompt, still carrying the guard's marks. `with_media` is for callers that go on
        to expand the one placeholder that each image or video leaves."""
        if not self._source:
            raise RequestError("this model has no chat template; use /v1/completions")
        variables = self._variables(chat)
        try:
            messages, tools = self._turns(chat, with_media)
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

    def encode(
        self, prompt: str | Chat, most_tokens: int, *, add_special_tokens: bool
    ) -> list[int] | None:
        text = prompt if isinstance(prompt, str) else self.render(prompt)
        if self.tokenizer.surely_exceeds(self.guard.restore(text), most_tokens):
            return None
        if isinstance(prompt, str):
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return self.guard.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        check_token_ids(ids, self.tokenizer.size, "tokens")
        return self.tokenizer.decode(ids)

    def token_names(self, ids: Sequence[int]) -> list[str]:
        return list(map(self.tokenizer.fast.id_to_token, ids))

    def describe(self) -> dict[str, Any]:
        names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
        found = {name: getattr(self._pretrained, name) for name in names}
        return {"tokenizer_class": type(self._pretrained).__name__, **found}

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

    def _turns(
        self, chat: Chat, with_media: bool
    ) -> tuple[list[dict[str, Any]], list[Mapping[str, Any]]]:
        messages = [self._message(message, with_media) for message in chat.messages]
        tools = list(chat.tools.definitions) if chat.tools else []
        if not self._tool_format:
            messages, tools = as_plain_turns(messages, tools), []
        if self._part_types and not self._takes_strings:
            for message in messages:
                if isinstance(message["content"], str):
                    message["content"] = [{"type": "text", "text": message["content"]}]
        return messages, tools

    @cached_property
    def _takes_strings(self) -> bool:
        """Some vision templates loop over parts, and so would lose a plain string."""
        probe = [{"role": "user", "content": "a plain string"}]
        with contextlib.suppress(Exception):
            return "a plain string" in self._pretrained.apply_chat_template(probe, tokenize=False)
        return False

    def _content(self, content: Any, with_media: bool) -> str | list[dict[str, str]]:
        if isinstance(content, str):
            return content
        parts = []
        for is_text, run in groupby(content, lambda part: part.get("type") in _TEXT_PARTS):
            if is_text:
                # Side by side, two texts could spell a control token between them.
                parts.append({"type": "text", "text": "\n".join(map(_text, run))})
            else:
                parts += [{"type": self._part_type(part.get("type"), with_media)} for part in run]
        return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts

    def _part_type(self, given: Any, with_media: bool) -> str:
        if not self._part_types:
            takes = "this model takes text only"
        elif given not in KIND_OF_PART:
            takes = "this model takes text, images and video"
        elif not with_media:
            takes = "this route takes text only"
        else:
            return self._part_types[KIND_OF_PART[given]]
        raise RequestError(f"{takes}, not {given!r:.40}", param="messages")

    def _message(self, given: Mapping[str, Any], with_media: bool) -> dict[str, Any]:
        message = {**given, "content": self._content(given.get("content") or "", with_media)}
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
        return self._tool_format.call_id(given) if self._tool_format else given


def _ends_with(text: str, tag: str) -> bool:
    return text.rstrip().endswith(tag)


def _text(part: Mapping[str, Any]) -> str:
    if not isinstance(text := part.get("text"), str):
        raise RequestError("a text part needs text", param="messages")
    return text


def _decoded(function: Mapping[str, Any]) -> dict[str, Any]:
    """Templates take arguments as an object; the API carries them as JSON text."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = parse_json_text(arguments)
    return {**function, "arguments": arguments}
