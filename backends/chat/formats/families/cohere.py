"""Command R7B and Command A: a plan, then a JSON list of actions or a response."""

from dataclasses import replace

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat

FORMAT = ToolFormat(
    "cohere",
    marker="<|START_ACTION|>",
    before="[\n    ",
    heads=('{"tool_call_id": "$id", "tool_name": "$name", "parameters": ',),
    tails=("}",),
    between=",\n    ",
    after="\n]<|END_ACTION|>",
)
REASONING = ReasoningFormat(
    "cohere",
    "<|START_THINKING|>",
    "<|END_THINKING|>",
    answer_opens=("<|START_RESPONSE|>",),
    answer_close="<|END_RESPONSE|>",
    framing="optional",
)
VARIANTS = (
    replace(
        REASONING, name="cohere-text", answer_opens=("<|START_TEXT|>",), answer_close="<|END_TEXT|>"
    ),
)
