"""LFM2: a Python list of calls with keyword arguments."""

from backends.chat.formats.notation import Keywords
from backends.chat.formats.tool_format import ToolFormat

FORMAT = ToolFormat(
    "lfm2",
    marker="<|tool_call_start|>",
    before="[",
    heads=("$name",),
    arguments=Keywords(),
    between=", ",
    after="]<|tool_call_end|>",
)
