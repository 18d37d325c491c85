"""How each family of models writes a tool call."""

from __future__ import annotations

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """A reply with calls is: text, `marker`, `before`, calls joined by `between`, `after`."""

    name: str
    marker: str
    before: str
    between: str | None
    after: str
    arguments_key: str = "arguments"

    def header(self, tool: str) -> str:
        """A call is this, then the arguments, then a closing brace."""
        return f'{{"name": {json.dumps(tool)}, "{self.arguments_key}": '


HERMES = ToolFormat(
    "hermes", "<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
)
MISTRAL = ToolFormat("mistral", "[TOOL_CALLS]", "[", ", ", "]")
# With no marker, a call is the whole reply. Llama 3's templates take one call a turn.
LLAMA3 = ToolFormat("llama3", "", "", None, "", "parameters")


def detect_format(template: str) -> ToolFormat | None:
    """None if the template knows no tools, or writes calls in a way that we do not parse."""
    if "tools" not in template:
        return None
    if HERMES.marker in template and not any(
        tag in template for tag in ("<function=", "<arg_key>")
    ):
        return HERMES
    if MISTRAL.marker in template and "[ARGS]" not in template:
        return MISTRAL
    return LLAMA3 if "<|start_header_id|>" in template and '"parameters"' in template else None
