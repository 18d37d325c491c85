"""Keys and values each between tags. Before 4.7, GLM put them on lines of their own."""

from dataclasses import replace

from backends.chat.formats.notation import Tags
from backends.chat.formats.tool_format import ToolFormat

_ARGUMENTS = Tags(
    before_key="<arg_key>",
    after_key="</arg_key><arg_value>",
    after_value="</arg_value>",
    close="</tool_call>",
)
_ON_LINES = replace(
    _ARGUMENTS, open="\n", after_key="</arg_key>\n<arg_value>", after_value="</arg_value>\n"
)
FORMAT = ToolFormat(
    "glm", marker="<tool_call>", heads=("$name",), arguments=_ARGUMENTS, between="<tool_call>"
)
VARIANTS = (replace(FORMAT, name="glm-4.5", arguments=_ON_LINES, between="\n<tool_call>"),)
