"""Each call is JSON between tags, as Hermes, Qwen, SmolLM3 and Granite 4 write it."""

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat

FORMAT = ToolFormat(
    "hermes",
    marker="<tool_call>",
    before="\n",
    heads=('{"name": "$name", "arguments": ',),
    tails=("}",),
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
)
REASONING = ReasoningFormat("think", "<think>", "</think>", padding="\n", after="\n\n")
