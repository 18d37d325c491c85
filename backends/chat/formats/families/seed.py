"""Seed-OSS: Qwen's XML under other tags, with no line breaks around a value."""

from dataclasses import replace

from backends.chat.formats.families import qwen_xml
from backends.chat.formats.notation import PYTHON
from backends.chat.formats.reasoning_format import ReasoningFormat

FORMAT = replace(
    qwen_xml.FORMAT,
    name="seed",
    marker="<seed:tool_call>",
    arguments=replace(
        qwen_xml.ARGUMENTS,
        after_key=">",
        after_value="</parameter>\n",
        close="</function>\n</seed:tool_call>",
        # Its template prints a list or an object as Python does.
        values=PYTHON,
    ),
    between="\n<seed:tool_call>\n",
)
REASONING = ReasoningFormat("seed", "<seed:think>", "</seed:think>")
