"""Gemma 4: bare keys in sorted order, and strings between a token of their own."""

from backends.chat.formats.notation import Notation
from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat

FORMAT = ToolFormat(
    "gemma4",
    marker="<|tool_call>",
    heads=("call:$name",),
    arguments=Notation(raw_quote='<|"|>', space="", sorts_keys=True),
    tails=("<tool_call|>",),
    between="<|tool_call>",
)
REASONING = ReasoningFormat(
    "gemma4", "<|channel>thought", "<channel|>", padding="\n", interrupts=True
)
