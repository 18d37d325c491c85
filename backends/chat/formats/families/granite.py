"""Granite 3: a JSON list of calls after one marker, and tags around an answer after reasoning."""

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat

FORMAT = ToolFormat(
    "granite",
    marker="<|tool_call|>",
    before="[",
    heads=('{"name": "$name", "arguments": ',),
    tails=("}",),
    between=", ",
    after="]",
    other_markers=("<tool_call>",),
)
REASONING = ReasoningFormat(
    "granite", "<think>", "</think>", answer_opens=("<response>",), answer_close="</response>"
)
