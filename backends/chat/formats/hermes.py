"""Each call is JSON between tags, as Hermes, Qwen and SmolLM3 write it."""

from backends.chat.tool_format import ToolFormat

FORMAT = ToolFormat(
    "hermes",
    marker="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    other_tags=("</tool_call>",),
)
