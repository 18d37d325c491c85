"""One module for each way of writing replies. It has a `FORMAT` for calls, and may have a
`REASONING`, and `VARIANTS` of either."""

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
    "lfm2",
    "llama3",
)
_MODULES = [import_module(f"{__name__}.{name}") for name in NAMES]
_ALL = [
    each
    for module in _MODULES
    for each in (
        module.FORMAT,
        getattr(module, "REASONING", None),
        *getattr(module, "VARIANTS", ()),
    )
]
TOOL_FORMATS = [each for each in _ALL if isinstance(each, ToolFormat)]
REASONING_FORMATS = [each for each in _ALL if isinstance(each, ReasoningFormat)]
