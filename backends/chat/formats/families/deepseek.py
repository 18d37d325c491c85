"""DeepSeek V3.1; V3 and R1, with the arguments in a code block; and the XML of V3.2 and V4."""

from dataclasses import replace

from backends.chat.formats.notation import Tags
from backends.chat.formats.tool_format import ToolFormat

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_BEGIN_ALL = f"<{_BAR}tool▁calls▁begin{_BAR}>"
_BEGIN = f"<{_BAR}tool▁call▁begin{_BAR}>"
_SEPARATOR = f"<{_BAR}tool▁sep{_BAR}>"
_END = f"<{_BAR}tool▁call▁end{_BAR}>"
_END_ALL = f"<{_BAR}tool▁calls▁end{_BAR}>"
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


def _xml_format(name: str, tag: str) -> ToolFormat:
    return ToolFormat(
        name,
        marker=f"<{_XML}{tag}>",
        heads=(f'\n<{_XML}invoke name="$name">',),
        arguments=_PARAMETERS,
        between="",
        after=f"\n</{_XML}{tag}>",
    )


VARIANTS = (
    replace(
        FORMAT,
        name="deepseek-v3",
        heads=(f"{_BEGIN}function{_SEPARATOR}$name\n```json\n",),
        tails=(f"\n```{_END}",),
        between="\n",
    ),
    _xml_format("deepseek-v3.2", "function_calls"),
    _xml_format("deepseek-v4", "tool_calls"),
)
