"""One JSON call a turn, as the whole reply or after `<|python_tag|>`."""

from backends.chat.formats.tool_format import ToolFormat

FORMAT = ToolFormat(
    "llama3",
    marker="<|python_tag|>",
    bare=True,
    heads=(
        '{"name": "$name", "parameters": ',
        *(
            f' {{ {kind}"name" : "$name" , "{key}" : '
            for kind in ("", '"type" : "function" , ')
            for key in ("parameters", "arguments")
        ),
    ),
    tails=("}", " }"),
)
