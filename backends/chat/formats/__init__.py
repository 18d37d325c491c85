"""One module for each way of writing replies. It has a `FORMAT` for calls, and may have older
`VARIANTS` of that and a `THOUGHT`."""

from importlib import import_module

from backends.chat.thought_format import ThoughtFormat
from backends.chat.tool_format import ToolFormat

# In the order in which they are tried on a template.
NAMES = (
    "granite",
    "hermes",
    "qwen_xml",
    "glm",
    "mistral",
    "deepseek",
    "gemma4",
    "harmony",
    "cohere",
    "apriel",
    "lfm2",
    "llama3",
)
_MODULES = [import_module(f"{__name__}.{name}") for name in NAMES]
FORMATS: list[ToolFormat] = [
    each for module in _MODULES for each in (module.FORMAT, *getattr(module, "VARIANTS", ()))
]
THOUGHTS: list[ThoughtFormat] = [each.THOUGHT for each in _MODULES if hasattr(each, "THOUGHT")]
