"""The description of how a model writes tool calls. The grammar and the parser both read it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from backends.chat.notation import JSON, NamedArguments

NAME, ID = "$name", "$id"
# Both are regular expressions. Whitespace is bounded, so that a model cannot stall in it.
ID_PATTERN, GAP_PATTERN = r"[A-Za-z0-9_]{1,40}", r"[ \t\r\n]{0,24}"


def pieces_of(layout: str) -> list[str]:
    """A layout's `$name`, `$id`, runs of whitespace and the texts between them."""
    return [piece for piece in re.split(r"(\$name|\$id|\s+)", layout) if piece]


@dataclass(frozen=True)
class ToolFormat:
    """A reply with calls is: text, `marker`, `before`, calls joined by `between`, `after`.
    A call is one of `heads`, its arguments, and one of `tails`. We write the first of each."""

    name: str
    marker: str
    heads: tuple[str, ...]
    tails: tuple[str, ...] = ("",)
    before: str = ""
    # None if a reply has one call at most. `after` may not start with it, unless it is empty:
    # the grammar's lexer never goes back.
    between: str | None = None
    after: str = ""
    # None for a JSON object.
    arguments: NamedArguments | None = None
    # Whether a call may start an answer with no marker. Its whitespace is then the model's choice.
    bare: bool = False
    # Turns a client's call id into one that the model's templates accept.
    call_id: Callable[[str], str] = str

    @property
    def texts(self) -> list[str]:
        """All that it writes besides names and values."""
        fixed = [self.marker, self.before, self.between or "", self.after, *self.heads, *self.tails]
        if named := self.arguments:
            fixed += [each for each in astuple(named) if isinstance(each, str)]
            fixed.append(named.values.raw_quote)
        return fixed

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """From OpenAI's call objects, with their arguments decoded."""
        written = list(map(self._write_call, calls))
        runs = written if self.between is None else [self.between.join(written)]
        return "\n".join(self.marker + self.before + run + self.after for run in runs)

    def _write_call(self, call: Mapping[str, Any]) -> str:
        function = call["function"]
        given = {NAME: function["name"], ID: call.get("id", "")}
        head, tail = (
            "".join(given.get(piece, piece) for piece in pieces_of(layouts[0]))
            for layouts in (self.heads, self.tails)
        )
        arguments = function["arguments"]
        notation = self.arguments if self.arguments and isinstance(arguments, Mapping) else JSON
        return head + notation.write(arguments) + tail
