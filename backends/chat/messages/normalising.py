"""Brings messages, in each shape that clients send them, into the one that templates read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, Final, Literal, NotRequired, Required, TypedDict, cast

import jiter

from backends.chat.messages.parts import refusal
from backends.contract.json_text import parse_json_text
from backends.contract.messages import ROLES, Content, ContentPart, FunctionCall, Message, Role

REASONING_KEY: Final = "reasoning_content"
# Templates and clients differ in which of these they use.
REASONING_KEYS: Final = (REASONING_KEY, "reasoning", "thinking")
KNOWN_KEYS = {"role", "content", "name", "refusal", "tool_calls", "tool_call_id", *REASONING_KEYS}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


class TemplateFunctionCall(TypedDict):
    name: str
    # An object, except for the few templates that need JSON text.
    arguments: Any


class TemplateToolCall(TypedDict):
    id: str
    type: NotRequired[Literal["function"]]
    function: TemplateFunctionCall


class TemplateMessage(TypedDict, total=False):
    """A `Message` as templates read it: it has content, and no key whose value is None."""

    role: Required[Role]
    content: Required[Content]
    name: str
    tool_calls: list[TemplateToolCall]
    tool_call_id: str
    reasoning_content: str
    # Copies of `reasoning_content`, made just before a template reads the message.
    reasoning: str
    thinking: str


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
    parts: list[ContentPart] = []
    for piece in filter(None, pieces):
        parts += [{"type": "text", "text": piece}] if isinstance(piece, str) else piece
    return parts


def with_reasoning(message: TemplateMessage, text: str) -> TemplateMessage:
    """Return the message with this reasoning, under each key that a template may read."""
    return message | {"reasoning_content": text, "reasoning": text, "thinking": text}


def plain_message(
    given: Message, part_type: Callable[[Any], str], call_id: Callable[[str], str]
) -> TemplateMessage:
    """`part_type` gives the template's word for a part that is no text, or refuses it."""
    thoughts = [given.get(REASONING_KEY), given.get("reasoning"), given.get("thinking")]
    content = given.get("content") or ""
    if not isinstance(content, str):
        if given["role"] == "assistant":
            parts = [part for part in content if part.get("type") in _THOUGHT_PARTS]
            thoughts.append("\n".join(filter(None, map(_thought, parts))))
            content = [part for part in content if part.get("type") not in _THOUGHT_PARTS]
        content = _content(content, part_type)
    # Unknown keys stay, since the template may read them.
    dropped = (*REASONING_KEYS, "refusal", "tool_calls")
    kept = {key: value for key, value in given.items() if value is not None and key not in dropped}
    message = cast(TemplateMessage, kept)
    message["content"] = join_content(content, given.get("refusal") or "")
    if thought := "\n".join(dict.fromkeys(filter(None, thoughts))):
        message[REASONING_KEY] = thought
    if "tool_call_id" in message:
        message["tool_call_id"] = call_id(message["tool_call_id"])
    if calls := given.get("tool_calls"):
        if message["role"] != "assistant":
            raise refusal(f"a {message['role']} message cannot have tool_calls")
        message["tool_calls"] = [
            {**call, "id": call_id(call.get("id", "")), "function": _decoded(call["function"])}
            for call in calls
        ]
    return message


def _content(given: Sequence[ContentPart], part_type: Callable[[Any], str]) -> Content:
    parts: list[ContentPart] = []
    for is_text, run in groupby(given, lambda part: part.get("type") in _TEXT_PARTS):
        if is_text:
            # Side by side, two texts could spell a control token between them.
            parts.append({"type": "text", "text": "\n".join(map(_text, run))})
        else:
            parts += [{"type": part_type(part.get("type"))} for part in run]
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or ""


def _text(part: ContentPart) -> str:
    key = "refusal" if part.get("type") == "refusal" else "text"
    if not isinstance(text := part.get(key), str):
        raise refusal(f"a {key} part needs {key}")
    return text


def _thought(part: ContentPart) -> str:
    """Mistral's clients nest text parts in it. A redacted one has nothing to read."""
    text = part.get("thinking") or part.get("reasoning") or part.get("text") or ""
    return text if isinstance(text, str) else "".join(map(_text, text))


def _decoded(function: FunctionCall) -> TemplateFunctionCall:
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
