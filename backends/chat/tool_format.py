"""The description of how a model writes tool calls. The grammar and the parser both read it."""

from __future__ import annotations

import json
from collections.abc import Callable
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
    # Tags of a call that a tokenizer may count as special, besides the marker.
    other_tags: tuple[str, ...] = ()
    # Turns a client's call id into one that the model's templates accept.
    call_id: Callable[[str], str] = str

    def header(self, tool: str) -> str:
        """A call is this, then the arguments, then a closing brace."""
        return f'{{"name": {json.dumps(tool)}, "{self.arguments_key}": '
