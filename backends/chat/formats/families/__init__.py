"""One module for each way of writing replies.

Each has a `FORMAT` for tool calls, and may have a `REASONING` format, and `VARIANTS` of either.
"""

from importlib import import_module

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat

# In the order in which they are tried on a template.
NAMES = (
    "granite",
    "hermes",
    "qwen_xml",
    "seed",
    "glm",
    "mistral",
    "deepseek",
    "gemma4",
    "harmony",
    "cohere",
    "apriel",
    "nemotron",
    "lfm2",
    "llama3",
)


def _all_formats() -> list[object]:
    formats = []
    for name in NAMES:
        module = import_module(f"{__name__}.{name}")
        formats.append(module.FORMAT)
        if hasattr(module, "REASONING"):
            formats.append(module.REASONING)
        formats += getattr(module, "VARIANTS", ())
    return formats


TOOL_FORMATS = [entry for entry in _all_formats() if isinstance(entry, ToolFormat)]
REASONING_FORMATS = [entry for entry in _all_formats() if isinstance(entry, ReasoningFormat)]
