"""Writes tools, calls and results into plain turns, for templates that know no tools."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from backends.chat.formats.hermes import FORMAT as HERMES

_INSTRUCTIONS = """\
You can call these functions:
{tools}

To call one, reply with:
<tool_call>
{{"name": "function_name", "arguments": {{"argument": "value"}}}}
</tool_call>
Its result will follow in <tool_response> tags."""


def as_plain_turns(
    messages: Sequence[dict[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            result = join_content("<tool_response>", message["content"], "</tool_response>")
            earlier = turns.pop()["content"] if previous_role == "tool" else ""
            turns.append({"role": "user", "content": join_content(earlier, result)})
        elif calls := message.get("tool_calls"):
            content = join_content(message["content"], _written_calls(calls))
            turns.append({"role": "assistant", "content": content})
        else:
            turns.append(message)
        previous_role = message["role"]
    if not tools:
        return turns
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system = turns.pop(0)["content"] if turns and turns[0]["role"] == "system" else ""
    content = join_content(system, _INSTRUCTIONS.format(tools=listed))
    return [{"role": "system", "content": content}, *turns]


def join_content(*pieces: str | list[Any]) -> str | list[Any]:
    """Join texts by lines; if any piece is a list of parts, so is the result."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n".join(filter(None, texts))
    lists = ([{"type": "text", "text": p}] if isinstance(p, str) else p for p in pieces if p)
    return [part for parts in lists for part in parts]


def _written_calls(calls: Sequence[Mapping[str, Any]]) -> str:
    written = (
        f"{HERMES.header(f['name'])}{json.dumps(f['arguments'], ensure_ascii=False)}}}"
        for f in (call["function"] for call in calls)
    )
    return HERMES.marker + HERMES.before + (HERMES.between or "").join(written) + HERMES.after
