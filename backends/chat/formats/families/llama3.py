"""One JSON call a turn, as the whole reply or after `<|python_tag|>`."""

from backends.chat.formats.tool_format import ToolFormat

FORMAT = ToolFormat(
    "llama3",
    marker="<|python_tag|>",
    bare=True,
    heads=(
        '{"name": "$name", "parameters": ',
        # A space in a layout admits any whitespace, or none.
        ' { "name" : "$name" , "parameters" : ',
        ' { "name" : "$name" , "arguments" : ',
        ' { "type" : "function" , "name" : "$name" , "parameters" : ',
        ' { "type" : "function" , "name" : "$name" , "arguments" : ',
    ),
    tails=("}", " }"),
)
