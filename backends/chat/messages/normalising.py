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
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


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
    """Check the shape of messages that have not passed the server's body model."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise refusal("messages must be a list of at least one message")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise refusal(f"messages[{index}] needs a role, one of {', '.join(ROLES)}")
        if not _has_valid_content(message):
            raise refusal(f"messages[{index}] needs content: text, or a list of parts")


def _has_valid_content(message: Mapping[str, Any]) -> bool:
    content = message.get("content")
    if content is None:
        return bool(message["role"] == "assistant")
    if isinstance(content, list | tuple):
        return all(isinstance(part, Mapping) for part in content)
    return isinstance(content, str)


def join_content(*contents: Content, gap: str = "\n") -> Content:
    """Join contents. If any is a list of parts, so is the result."""
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return gap.join(filter(None, texts))
    parts: list[ContentPart] = []
    for content in filter(None, contents):
        parts += _as_parts(content)
    return parts


def in_parts(messages: Sequence[TemplateMessage]) -> list[TemplateMessage]:
    """Return the messages with each one's content as a list of parts."""
    return [message | {"content": _as_parts(message["content"])} for message in messages]


def with_markers(message: TemplateMessage, markers: Mapping[str, str]) -> TemplateMessage:
    """Return the message as one text, in which a marker stands for each image or video."""
    parts = _as_parts(message["content"])
    texts = (part["text"] if part["type"] == "text" else markers[part["type"]] for part in parts)
    return message | {"content": "".join(texts)}


def _as_parts(content: Content) -> Sequence[ContentPart]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content


def with_reasoning(message: TemplateMessage, text: str) -> TemplateMessage:
    """Return the message with this reasoning, under each key that a template may read."""
    return message | {"reasoning_content": text, "reasoning": text, "thinking": text}


def normalise_message(
    given: Message, part_type: Callable[[Any], str], call_id: Callable[[str], str]
) -> TemplateMessage:
    """Return a client's message as templates read it.

    `part_type` gives the template's word for a part that is no text, or refuses it. `call_id`
    gives an id that the template accepts.
    """
    is_assistant = given["role"] == "assistant"
    reasonings = [given.get(REASONING_KEY), given.get("reasoning"), given.get("thinking")]
    content = given.get("content") or ""
    if not isinstance(content, str):
        if is_assistant:
            parts = [part for part in content if part.get("type") in _REASONING_PARTS]
            reasonings.append("\n".join(filter(None, map(_reasoning_text, parts))))
            content = [part for part in content if part.get("type") not in _REASONING_PARTS]
        content = _content(content, part_type)

    # Unknown keys stay, since the template may read them.
    dropped = (*REASONING_KEYS, "refusal", "tool_calls")
    kept = {key: value for key, value in given.items() if value is not None and key not in dropped}
    message = cast(TemplateMessage, kept)
    message["content"] = join_content(content, given.get("refusal") or "")
    # Some clients send the same reasoning under several keys.
    distinct_reasonings = dict.fromkeys(filter(None, reasonings))
    if distinct_reasonings:
        message[REASONING_KEY] = "\n".join(distinct_reasonings)
    if "tool_call_id" in message:
        message["tool_call_id"] = call_id(message["tool_call_id"])
    calls = given.get("tool_calls")
    if calls:
        if not is_assistant:
            raise refusal(f"a {message['role']} message cannot have tool_calls")
        message["tool_calls"] = [
            {**call, "id": call_id(call.get("id", "")), "function": _decoded(call["function"])}
            for call in calls
        ]
    return message


def _content(given: Sequence[ContentPart], part_type: Callable[[Any], str]) -> Content:
    """Return parts as plain text if they are all text, and otherwise as bare parts."""
    parts: list[ContentPart] = []
    for is_text, run in groupby(given, lambda part: part.get("type") in _TEXT_PARTS):
        if is_text:
            # Side by side, two texts could spell a control token between them.
            parts.append({"type": "text", "text": "\n".join(map(_text, run))})
        else:
            parts += [{"type": part_type(part.get("type"))} for part in run]
    if not parts:
        return ""
    if len(parts) == 1 and "text" in parts[0]:
        return parts[0]["text"]
    return parts


def _text(part: ContentPart) -> str:
    key = "refusal" if part.get("type") == "refusal" else "text"
    text = part.get(key)
    if not isinstance(text, str):
        raise refusal(f"a {key} part needs {key}")
    return text


def _reasoning_text(part: ContentPart) -> str:
    """Return a part's reasoning. Mistral's clients nest parts, and a redacted one has none."""
    text = part.get("thinking") or part.get("reasoning") or part.get("text") or ""
    return text if isinstance(text, str) else "".join(map(_text, text))


def _decoded(function: FunctionCall) -> TemplateFunctionCall:
    """Return a call with its arguments as an object. The API carries them as JSON text."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parsed(arguments)
    if not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments}
    return {**function, "arguments": arguments}


def _parsed(text: str) -> Any:
    """Parse arguments. If they were cut off, return what they have; if broken, the text."""
    with contextlib.suppress(ValueError):
        return parse_json_text(text)
    try:
        jiter.from_json(text.encode())
    except ValueError as error:
        if str(error).startswith("EOF while parsing"):
            with contextlib.suppress(ValueError):
                return jiter.from_json(text.encode(), partial_mode="trailing-strings")
    return text
