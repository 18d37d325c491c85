"""One conversation, which must come out the same in every API."""

import json
import re
from typing import Literal

import pydantic

from tests.support.server import ASK, CHAT

SYSTEM = "You are a storyteller."
QUESTION = ASK[0]["content"]


class Sluice(pydantic.BaseModel):
    position: Literal["open", "shut"]


SCHEMA = Sluice.model_json_schema() | {"additionalProperties": False}
POSITIONS = [{"position": "open"}, {"position": "shut"}]
FUNCTION = {"name": "set_sluice", "description": "Moves the gate.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "set_sluice", "arguments": json.dumps(POSITIONS[0])},
}
ROUND_TRIP = [
    *ASK,
    {"role": "assistant", "content": "One moment.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "It is open."},
]


def by_chat(server, messages=None, **fields):
    """The greedy text of twelve tokens, and the length of its prompt."""
    messages = messages or [{"role": "system", "content": SYSTEM}, *ASK]
    reply = server.post(CHAT, messages=messages, **{"temperature": 0, "max_tokens": 12} | fields)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def ignored(response):
    assert response.status_code == 200, response.text
    return set(response.headers.get("x-tidemill-ignored", "").split(", ")) - {""}


def named_events(response):
    assert response.status_code == 200, response.text
    found = re.findall(r"^event: (.*)\ndata: (.*)$", response.text, re.MULTILINE)
    events = [json.loads(data) for _, data in found]
    assert [name for name, _ in found] == [each["type"] for each in events]
    return events
