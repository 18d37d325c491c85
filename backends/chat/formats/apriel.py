"""Apriel: a JSON list of calls between tags, and thoughts that a sentence opens."""

from backends.chat.thought_format import ThoughtFormat
from backends.chat.tool_format import ToolFormat

FORMAT = ToolFormat(
    "apriel",
    marker="<tool_calls>",
    before="[",
    heads=('{"name": "$name", "arguments": ',),
    tails=("}", ', "id": "$id"}'),
    between=", ",
    after="]</tool_calls>",
)
THOUGHT = ThoughtFormat(
    "apriel",
    "Here are my reasoning steps:",
    "[BEGIN FINAL RESPONSE]",
    padding="\n",
    after="\n",
    answer_close="[END FINAL RESPONSE]",
)
