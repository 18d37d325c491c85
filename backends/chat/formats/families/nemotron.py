"""Nemotron Nano 2: a JSON list of calls between tags. Nemotron 3 has Qwen's XML instead."""

from backends.chat.formats.tool_format import ToolFormat

FORMAT = ToolFormat(
    "nemotron",
    marker="<TOOLCALL>",
    before="[",
    heads=('{"name": "$name", "arguments": ',),
    tails=("}",),
    between=", ",
    after="]</TOOLCALL>",
)
