"""Puts a short note in the place of each attachment in a history that the model cannot read.

An agent sends its whole history with each request, so refusing one picture that a tool returned
would refuse every later turn too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from backends.chat.messages.files import file_of
from backends.chat.messages.parts import KIND_OF_PART, KIND_OF_UNREADABLE_PART
from backends.contract.messages import ContentPart, Message, parts_of
from backends.contract.request import Chat
from backends.contract.sender import IgnoredFields


def with_attachment_notes(chat: Chat, *, takes_images: bool, ignored: IgnoredFields) -> Chat:
    """Replace unreadable attachments, except in the user's newest turn, which is to be refused."""
    unreadable = dict(KIND_OF_UNREADABLE_PART)
    if not takes_images:
        unreadable |= KIND_OF_PART

    def readable(part: ContentPart) -> ContentPart:
        part_type = part.get("type")
        if not isinstance(part_type, str) or part_type not in unreadable:
            return part
        kind = unreadable[part_type]
        ignored.add(f"messages.{kind}")
        if kind == "file":
            return note_for(file_of(part).description, "only those of users and tools are read")
        return note_for(kind, "this model cannot read it")

    newest = users_newest_turn(chat.messages)
    messages = list(chat.messages)
    for index, message in enumerate(messages):
        parts = parts_of(message)
        if parts and index != newest:
            messages[index] = {**message, "content": [readable(part) for part in parts]}
    return replace(chat, messages=messages)


def users_newest_turn(messages: Sequence[Message]) -> int | None:
    """Find the index of the last user message, unless it follows a tool's result.

    OpenAI's tool messages hold only text, so agents send what a tool read in a user message next.
    """
    newest = None
    follows_result = False
    for index, message in enumerate(messages):
        if message["role"] in ("assistant", "tool"):
            follows_result = message["role"] == "tool"
        elif message["role"] == "user":
            newest = None if follows_result else index
    return newest


def note_for(what: str, cause: str) -> ContentPart:
    """Return the part that tells the model of an attachment which it does not get."""
    return {"type": "text", "text": f"[Attached {what} left out: {cause}.]"}
