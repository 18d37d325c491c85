"""One module for each way of writing tool calls. Each has a `FORMAT`."""

from importlib import import_module

from backends.chat.tool_format import ToolFormat

# In the order in which they are tried on a template.
NAMES = (
    "hermes",
    "mistral",
    "llama3",
)
FORMATS: list[ToolFormat] = [import_module(f"{__name__}.{name}").FORMAT for name in NAMES]
