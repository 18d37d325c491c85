"""Finds a place for system and developer messages in templates that have none, or only one."""

from __future__ import annotations

from collections import defaultdict
from itertools import groupby, takewhile

from backends.chat.messages.normalising import TemplateMessage, join_content
from backends.chat.templates.traits import Traits
from backends.contract.messages import Content

INSTRUCTION_ROLES = ("system", "developer")


def place_instructions(messages: list[TemplateMessage], traits: Traits) -> list[TemplateMessage]:
    """Return the messages with each instruction where the template will show it."""
    if not traits.shows_developer:
        messages = [_developer_as_system(message) for message in messages]
    leading = list(takewhile(_is_instruction, messages))
    rest = _place_later(messages[len(leading) :], is_shown=traits.shows_later_system)
    if not leading:
        return rest
    if len(leading) > 1 and not traits.shows_later_system:
        leading = [leading[0] | {"content": _joined(leading)}]
    ends_with_user = bool(rest) and rest[-1]["role"] == "user"
    if traits.shows_first_system and (traits.shows_system_before_results or ends_with_user):
        return leading + rest

    # The template would drop them, so they join a user's message.
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if traits.shows_first_system and users:
        # It forgets them after a tool's result, and otherwise puts them before the last question.
        index = users[-1]
    elif users and users[0] == 0:
        index = 0
    else:
        return [{"role": "user", "content": _joined(leading)}, *rest]
    rest[index] = rest[index] | {"content": _joined([*leading, rest[index]])}
    return rest


def _place_later(messages: list[TemplateMessage], *, is_shown: bool) -> list[TemplateMessage]:
    """Place the instructions in the midst of a conversation.

    Those that the template would not show join the user's next message or, amid tool calls, the
    latest one.
    """
    runs = [list(run) for _, run in groupby(messages, _is_instruction)]
    placed: list[TemplateMessage] = []
    # Both are by index in `placed`.
    latest_user = None
    additions: defaultdict[int, list[TemplateMessage]] = defaultdict(list)
    for run, following in zip(runs, [*runs[1:], []], strict=False):
        next_role = following[0]["role"] if following else None
        if not _is_instruction(run[0]) or (is_shown and next_role != "tool"):
            for message in run:
                if message["role"] == "user":
                    latest_user = len(placed)
                placed.append(message)
        elif next_role == "user":
            following[0] = following[0] | {"content": _joined([*run, following[0]])}
        elif latest_user is None or _is_answer(placed[-1]):
            latest_user = len(placed)
            placed.append({"role": "user", "content": _joined(run)})
        else:
            additions[latest_user] += run
    for index, added in additions.items():
        placed[index] = placed[index] | {"content": _joined([placed[index], *added])}
    return placed


def _developer_as_system(message: TemplateMessage) -> TemplateMessage:
    if message["role"] != "developer":
        return message
    return message | {"role": "system"}


def _is_instruction(message: TemplateMessage) -> bool:
    return message["role"] in INSTRUCTION_ROLES


def _is_answer(message: TemplateMessage) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _joined(messages: list[TemplateMessage]) -> Content:
    return join_content(*(message["content"] for message in messages), gap="\n\n")
