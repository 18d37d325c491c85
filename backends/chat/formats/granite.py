"""Granite 3: a JSON list of calls after one marker, and tags around the answer to a thought."""

from backends.chat.thought_format import ThoughtFormat
from backends.chat.tool_format import ToolFormat

FORMAT = ToolFormat(
    "granite",
    marker="<|tool_call|>",
    before="[",
    heads=('{"name": "$name", "arguments": ',),
    tails=("}",),
    between=", ",
    after="]",
)
THOUGHT = ThoughtFormat(
    "granite", "<think>", "</think>", answer_opens=("<response>",), answer_close="</response>"
)
