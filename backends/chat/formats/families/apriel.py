"""Apriel: a JSON list of calls between tags, and reasoning that a sentence opens."""

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat

FORMAT = ToolFormat(
    "apriel",
    marker="<tool_calls>",
    before="[",
    heads=('{"name": "$name", "arguments": ',),
    tails=("}", ', "id": "$id"}'),
    between=", ",
    after="]</tool_calls>",
)
REASONING = ReasoningFormat(
    "apriel",
    "Here are my reasoning steps:",
    "[BEGIN FINAL RESPONSE]",
    padding="\n",
    after="\n",
    answer_close="[END FINAL RESPONSE]",
)
