"""Brings messages, in each shape that clients send them, into the one that templates read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

import jiter

from backends.chat.messages.parts import refusal
from backends.contract.json_text import parse_json_text
from backends.contract.request import ROLES

Message: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[Any]

REASONING_KEY = "reasoning_content"
# Templates and clients differ in which of these they use.
REASONING_KEYS = (REASONING_KEY, "reasoning", "thinking")
KNOWN_KEYS = {"role", "content", "name", "refusal", "tool_calls", "tool_call_id", *REASONING_KEYS}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


def check_messages(messages: Any) -> None:
    """What the server's body model checks, for callers that have none."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise refusal("messages must be a list of at least one message")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or (role := message.get("role")) not in ROLES:
            raise refusal(f"messages[{index}] needs a role, one of {', '.join(ROLES)}")
        content = message.get("content", None)
        has_parts = isinstance(content, list | tuple) and all(
            isinstance(part, Mapping) for part in content
        )
        if not (has_parts or isinstance(content, str) or (content is None and role == "assistant")):
            raise refusal(f"messages[{index}] needs content: text, or a list of parts")


def join_content(*pieces: Content, gap: str = "\n") -> Content:
    """If any piece is a list of parts, so is the result."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return gap.join(filter(None, texts))
    lists = ([{"type": "text", "text": p}] if isinstance(p, str) else p for p in pieces if p)
    return [part for parts in lists for part in parts]


def plain_message(
    given: Mapping[str, Any], part_type: Callable[[Any], str], call_id: Callable[[str], str]
) -> Message:
    """`part_type` gives the template's word for a part that is no text, or refuses it."""
    message = {key: value for key, value in given.items() if value is not None}
    thoughts = [message.pop(key, "") for key in REASONING_KEYS]
    content = message.get("content", "")
    if not isinstance(content, str):
        if message["role"] == "assistant":
            parts = [part for part in content if part.get("type") in _THOUGHT_PARTS]
            thoughts.append("\n".join(filter(None, map(_thought, parts))))
            content = [part for part in content if part.get("type") not in _THOUGHT_PARTS]
        content = _content(content, part_type)
    message["content"] = join_content(content, message.pop("refusal", ""))
    if thought := "\n".join(dict.fromkeys(filter(None, thoughts))):
        message[REASONING_KEY] = thought
    if "tool_call_id" in message:
        message["tool_call_id"] = call_id(message["tool_call_id"])
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant":
            raise refusal(f"a {message['role']} message cannot have tool_calls")
        message["tool_calls"] = [
            {**call, "id": call_id(call.get("id", "")), "function": _decoded(call["function"])}
            for call in calls
        ]
    return message


def _content(given: Sequence[Mapping[str, Any]], part_type: Callable[[Any], str]) -> Content:
    parts = []
    for is_text, run in groupby(given, lambda part: part.get("type") in _TEXT_PARTS):
        if is_text:
            # Side by side, two texts could spell a control token between them.
            parts.append({"type": "text", "text": "\n".join(map(_text, run))})
        else:
            parts += [{"type": part_type(part.get("type"))} for part in run]
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or ""


def _text(part: Mapping[str, Any]) -> str:
    key = "refusal" if part.get("type") == "refusal" else "text"
    if not isinstance(text := part.get(key), str):
        raise refusal(f"a {key} part needs {key}")
    return text


def _thought(part: Mapping[str, Any]) -> str:
    """Mistral's clients nest text parts in it. A redacted one has nothing to read."""
    text = part.get("thinking") or part.get("reasoning") or part.get("text") or ""
    return text if isinstance(text, str) else "".join(map(_text, text))


def _decoded(function: Mapping[str, Any]) -> dict[str, Any]:
    """Templates take arguments as an object; the API carries them as JSON text."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parsed(arguments)
    if not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments}
    return {**function, "arguments": arguments}


def _parsed(text: str) -> Any:
    """A call that `max_tokens` cut off gives what it has so far. Other broken JSON stays text."""
    with contextlib.suppress(ValueError):
        return parse_json_text(text)
    try:
        jiter.from_json(text.encode())
    except ValueError as error:
        if str(error).startswith("EOF while parsing"):
            with contextlib.suppress(ValueError):
                return jiter.from_json(text.encode(), partial_mode="trailing-strings")
    return text
