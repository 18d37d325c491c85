"""DeepSeek V3.1; V3 and R1, with the arguments in a code block; and the XML of V3.2 and V4."""

from dataclasses import replace

from backends.chat.formats.notation import Tags
from backends.chat.formats.tool_format import ToolFormat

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
_XML = f"{_BAR}DSML{_BAR}"
_PARAMETERS = Tags(
    open="\n",
    before_key=f'<{_XML}parameter name="',
    after_key='" string="false">',
    after_key_of_string='" string="true">',
    after_value=f"</{_XML}parameter>\n",
    close=f"</{_XML}invoke>",
)
VARIANTS = (
    replace(
        FORMAT,
        name="deepseek-v3",
        heads=(f"{_BEGIN}function{_SEPARATOR}$name\n```json\n",),
        tails=(f"\n```{_END}",),
        between="\n",
    ),
    *(
        ToolFormat(
            name,
            marker=f"<{_XML}{tag}>",
            heads=(f'\n<{_XML}invoke name="$name">',),
            arguments=_PARAMETERS,
            between="",
            after=f"\n</{_XML}{tag}>",
        )
        for name, tag in (("deepseek-v3.2", "function_calls"), ("deepseek-v4", "tool_calls"))
    ),
)
