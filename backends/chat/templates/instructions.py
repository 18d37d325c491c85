"""Finds a place for system and developer messages in templates that have none, or only one."""

from __future__ import annotations

from collections import defaultdict
from itertools import groupby, takewhile

from backends.chat.messages.normalising import TemplateMessage, join_content
from backends.chat.templates.traits import Traits
from backends.contract.messages import Content

ROLES = ("system", "developer")
_GAP = "\n\n"


def place_instructions(given: list[TemplateMessage], traits: Traits) -> list[TemplateMessage]:
    messages = [
        each | {"role": "system"} if each["role"] == "developer" and not traits.developer else each
        for each in given
    ]
    leading = list(takewhile(lambda each: each["role"] in ROLES, messages))
    rest = messages[len(leading) :]
    if len(leading) > 1 and not traits.later_system:
        leading = [leading[0] | {"content": _joined(leading)}]
    rest = _place_later(rest, is_shown=traits.later_system)
    ends_with_user = bool(rest) and rest[-1]["role"] == "user"
    if not leading or (traits.first_system and (traits.system_before_results or ends_with_user)):
        return leading + rest
    users = [index for index, each in enumerate(rest) if each["role"] == "user"]
    if not users or (users[0] and not traits.first_system):
        return [{"role": "user", "content": _joined(leading)}, *rest]
    # Templates that forget it after a tool's result otherwise put it before the last question.
    place = users[-1 if traits.first_system else 0]
    rest[place] = rest[place] | {"content": _joined([*leading, rest[place]])}
    return rest


def _place_later(messages: list[TemplateMessage], *, is_shown: bool) -> list[TemplateMessage]:
    """They join the user's next message or, amid tool calls, the latest one."""
    runs = [list(run) for _, run in groupby(messages, lambda each: each["role"] in ROLES)]
    placed: list[TemplateMessage] = []
    additions, latest_user = defaultdict[int, list[TemplateMessage]](list), None
    for run, following in zip(runs, [*runs[1:], []], strict=False):
        next_role = following[0]["role"] if following else None
        if run[0]["role"] not in ROLES or (is_shown and next_role != "tool"):
            for message in run:
                latest_user = len(placed) if message["role"] == "user" else latest_user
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


def _is_answer(message: TemplateMessage) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _joined(messages: list[TemplateMessage]) -> Content:
    return join_content(*(each["content"] for each in messages), gap=_GAP)
