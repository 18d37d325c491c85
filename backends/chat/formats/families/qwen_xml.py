"""Each argument between tags of its own, as Qwen3.5 and Qwen3-Coder write them."""

from backends.chat.formats.notation import Tags
from backends.chat.formats.tool_format import ToolFormat

ARGUMENTS = Tags(
    open="\n",
    before_key="<parameter=",
    after_key=">\n",
    after_value="\n</parameter>\n",
    close="</function>\n</tool_call>",
)
FORMAT = ToolFormat(
    "qwen-xml",
    marker="<tool_call>",
    before="\n",
    heads=("<function=$name>",),
    arguments=ARGUMENTS,
    between="\n<tool_call>\n",
    head_is_tag=True,
)
