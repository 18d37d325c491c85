"""LFM2: a Python list of calls with keyword arguments."""

from backends.chat.notation import NamedArguments, Notation
from backends.chat.tool_format import ToolFormat

FORMAT = ToolFormat(
    "lfm2",
    marker="<|tool_call_start|>",
    before="[",
    heads=("$name",),
    arguments=NamedArguments(
        open="(", after_key="=", between=", ", close=")", values=Notation(is_python=True)
    ),
    between=", ",
    after="]<|tool_call_end|>",
)
