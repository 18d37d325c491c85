"""Each call is JSON between tags, as Hermes, Qwen, SmolLM3 and Granite 4 write it."""

from backends.chat.thought_format import ThoughtFormat
from backends.chat.tool_format import ToolFormat

FORMAT = ToolFormat(
    "hermes",
    marker="<tool_call>",
    before="\n",
    heads=('{"name": "$name", "arguments": ',),
    tails=("}",),
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
)
THOUGHT = ThoughtFormat("think", "<think>", "</think>", padding="\n", after="\n\n")
