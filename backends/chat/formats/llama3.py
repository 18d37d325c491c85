"""With no marker, a call is the whole reply. Llama 3's templates take one call a turn."""

from backends.chat.tool_format import ToolFormat

FORMAT = ToolFormat(
    "llama3", marker="", before="", between=None, after="", arguments_key="parameters"
)
