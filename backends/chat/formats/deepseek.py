"""DeepSeek V3.1 and, with the arguments in a code block, V3 and R1."""

from dataclasses import replace

from backends.chat.tool_format import ToolFormat

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_BEGIN_ALL, _BEGIN, _SEPARATOR, _END, _END_ALL = (
    f"<{_BAR}tool▁{words}{_BAR}>"
    for words in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
FORMAT = ToolFormat(
    "deepseek",
    marker=_BEGIN_ALL,
    heads=(f"{_BEGIN}$name{_SEPARATOR}",),
    tails=(_END,),
    between="",
    after=_END_ALL,
)
VARIANTS = (
    replace(
        FORMAT,
        name="deepseek-v3",
        heads=(f"{_BEGIN}function{_SEPARATOR}$name\n```json\n",),
        tails=(f"\n```{_END}",),
        between="\n",
    ),
)
