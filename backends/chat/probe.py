"""Finds a template's tool format by having it write a call, and parsing that back."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

from backends.chat.formats import FORMATS
from backends.chat.parser import ReplyParser, ReplyShape, Thinking
from backends.chat.tool_format import ToolFormat
from backends.contract.output import Delta

_NAME, _ARGUMENTS = "probe_tide", {"harbour": "Probeport"}
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "The tide.",
        "parameters": {
            "type": "object",
            "properties": {"harbour": {"type": "string", "description": "Its name."}},
            "required": ["harbour"],
        },
    },
}
_QUESTION = {"role": "user", "content": "When is high tide?"}
_CALL = {
    "id": "probe0001",
    "type": "function",
    "function": {"name": _NAME, "arguments": _ARGUMENTS},
}
_ANSWER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


def find_tool_format(apply_template: Callable[..., Any]) -> ToolFormat | None:
    """None if the template shows no tools, or writes calls in a way that we do not parse."""

    def render(*messages: dict[str, Any], opens_turn: bool) -> str:
        # A template may refuse with any exception.
        with contextlib.suppress(Exception):
            settings = {"tokenize": False, "add_generation_prompt": opens_turn}
            return str(apply_template(list(messages), tools=[_TOOL], **settings))
        return ""

    prompt = render(_QUESTION, opens_turn=True)
    if _NAME not in prompt:
        return None
    whole = render(_QUESTION, _ANSWER, opens_turn=False)
    if _ARGUMENTS["harbour"] not in whole:
        # It writes no past calls, so only its instructions to the model can tell.
        return next((each for each in FORMATS if each.marker and each.marker in prompt), None)
    reply = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071 - no paths
    return next((each for each in FORMATS if _parses_back(each, reply)), None)


def _parses_back(form: ToolFormat, reply: str) -> bool:
    delta = Delta()
    ReplyParser(ReplyShape(Thinking.MAY_OPEN, form, (_NAME,))).push(reply, delta, last=True)
    with contextlib.suppress(ValueError):
        calls = [(call.name, json.loads(call.arguments)) for call in delta.tool_calls]
        return calls == [(_NAME, _ARGUMENTS)]
    return False
