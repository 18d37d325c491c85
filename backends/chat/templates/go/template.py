"""Writes a prompt with a Go template, giving it the values that Ollama does."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from typing import Any

from backends.chat.messages.normalising import TemplateMessage
from backends.chat.templates.go.interpreter import FUNCTION_NAMES, execute
from backends.chat.templates.go.syntax import (
    Block,
    Call,
    Fields,
    GoTemplateError,
    Node,
    Operand,
    Pipeline,
    parse,
)

# Marks where a reply that is to be continued ends.
_END_OF_REPLY = "\0end of reply\0"


class GoTemplate(str):
    """The source of a Go template. It stands wherever that of a Jinja template may."""

    def __init__(self, source: str) -> None:
        self._nodes = parse(source, FUNCTION_NAMES)
        self._reads_messages = _reads("Messages", source)
        if not (self._reads_messages or _reads("Response", source)):
            self._nodes += parse("{{ .Response }}", FUNCTION_NAMES)

    def render(
        self,
        messages: Sequence[TemplateMessage],
        now: datetime | None = None,
        /,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """Take the time to show, and the arguments of transformers' `apply_chat_template`."""
        turns = _merged(_as_go_messages(messages))
        # The template opens a reply after any message but a reply, which it leaves open.
        ends_in_reply = turns[-1]["Role"] == "assistant"
        if add_generation_prompt and ends_in_reply:
            turns.append({"Role": "user", "Content": ""})
        elif continue_final_message:
            turns[-1]["Content"] += _END_OF_REPLY
        elif not (add_generation_prompt or ends_in_reply):
            raise GoTemplateError("it always adds the generation prompt")
        thinking = self._thinking(variables)
        today = (now or datetime.now()).date()
        if self._reads_messages:
            system = "\n\n".join(turn["Content"] for turn in turns if turn["Role"] == "system")
            values = {"System": system, "Messages": turns, "Tools": tools}
            prompt = execute(self._nodes, values | thinking, today)
        else:
            prompt = self._render_each_exchange(turns, thinking, today)
        return prompt.rpartition(_END_OF_REPLY)[0] if continue_final_message else prompt

    def _thinking(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        level = variables.get("reasoning_effort")
        switch = variables.get("enable_thinking")
        # A model that has levels reasons whatever the switch says.
        if _reads("ThinkLevel", self):
            switch = True if level else None
        return {"IsThinkSet": switch is not None, "Think": bool(switch), "ThinkLevel": level}

    def _render_each_exchange(
        self, turns: list[dict[str, Any]], thinking: dict[str, Any], today: date
    ) -> str:
        """Run a template of the older kind, which sees one prompt and its response at a time."""
        *earlier, last = _exchanges(turns)
        texts = [execute(self._nodes, exchange | thinking, today) for exchange in earlier]
        opening, _ = _up_to_response(self._nodes)
        return "".join(texts) + execute(opening, last | thinking, today)


def _reads(field: str, source: str) -> bool:
    return re.search(rf"\.{field}\b", source) is not None


def _as_go_messages(messages: Sequence[TemplateMessage]) -> Iterator[dict[str, Any]]:
    tool_names: dict[str, str] = {}
    for message in messages:
        calls = message.get("tool_calls", [])
        tool_names |= {call["id"]: call["function"]["name"] for call in calls}
        call_id = message.get("tool_call_id", "")
        if not isinstance(message["content"], str):
            raise GoTemplateError("it takes text only")
        yield {
            "Role": message["role"],
            "Content": message["content"],
            "Thinking": message.get("thinking"),
            "ToolCalls": [{"ID": call["id"], "Function": call["function"]} for call in calls],
            "ToolName": tool_names.get(call_id),
            "ToolCallID": call_id,
        }


def _merged(messages: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join plain messages of one role that follow each other."""
    turns: list[dict[str, Any]] = []
    for message in messages:
        is_plain = message["Role"] != "tool" and not (message["ToolCalls"] or message["Thinking"])
        if turns and is_plain and turns[-1]["Role"] == message["Role"]:
            turns[-1]["Content"] += "\n\n" + message["Content"]
        else:
            turns.append(message)
    return turns


def _exchanges(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Group turns into a system prompt, a prompt and a response, of which any may be missing."""
    order = ["System", "Prompt", "Response"]
    fields = dict(zip(("system", "user", "assistant"), order, strict=True))
    exchanges: list[dict[str, Any]] = [{}]
    for turn in turns:
        field = fields.get(turn["Role"])
        if field is None:
            continue
        if any(later in exchanges[-1] for later in order[order.index(field) :]):
            exchanges.append({})
        exchanges[-1][field] = turn["Content"]
    return exchanges


def _up_to_response(nodes: list[Node]) -> tuple[list[Node], bool]:
    """Return the nodes without all that follows the first `.Response`, and whether there is one."""
    kept: list[Node] = []
    for node in nodes:
        if isinstance(node, Pipeline) and _has_response(node):
            return [*kept, node], True
        if isinstance(node, Block):
            body, is_in_body = _up_to_response(node.body)
            if is_in_body:
                return [*kept, replace(node, body=body, otherwise=[])], True
            otherwise, is_in_otherwise = _up_to_response(node.otherwise)
            if is_in_otherwise:
                return [*kept, replace(node, otherwise=otherwise)], True
        kept.append(node)
    return kept, False


def _has_response(value: Pipeline | Operand) -> bool:
    if isinstance(value, Pipeline):
        return any(map(_has_response, value.stages))
    if isinstance(value, Call):
        return any(map(_has_response, value.arguments))
    return isinstance(value, Fields) and "Response" in value.names
