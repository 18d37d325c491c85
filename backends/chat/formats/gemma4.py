"""Gemma 4: bare keys in sorted order, and strings between a token of their own."""

from backends.chat.notation import NamedArguments, Notation
from backends.chat.thought_format import ThoughtFormat
from backends.chat.tool_format import ToolFormat

FORMAT = ToolFormat(
    "gemma4",
    marker="<|tool_call>",
    heads=("call:$name",),
    arguments=NamedArguments(
        open="{",
        after_key=":",
        between=",",
        close="}",
        values=Notation(raw_quote='<|"|>', space="", sorts_keys=True),
    ),
    tails=("<tool_call|>",),
    between="<|tool_call>",
)
THOUGHT = ThoughtFormat("gemma4", "<|channel>thought", "<channel|>", padding="\n")
