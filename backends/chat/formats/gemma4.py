"""Gemma 4: bare keys in sorted order, and strings between a token of their own."""

from backends.chat.notation import Notation
from backends.chat.thought_format import ThoughtFormat
from backends.chat.tool_format import ToolFormat

FORMAT = ToolFormat(
    "gemma4",
    marker="<|tool_call>",
    heads=("call:$name",),
    arguments=Notation(raw_quote='<|"|>', space="", sorts_keys=True),
    tails=("<tool_call|>",),
    between="<|tool_call>",
)
THOUGHT = ThoughtFormat("gemma4", "<|channel>thought", "<channel|>", padding="\n", interrupts=True)
