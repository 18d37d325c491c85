"""The description of how a model writes tool calls. The grammar and the parser both read it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backends.chat.formats.notation import JSON, Arguments
from backends.chat.formats.patterns import GAP, escaped, one_of

NAME, ID = "$name", "$id"
_ID_PATTERN = r"[A-Za-z0-9_]{1,40}"
_PIECE = re.compile(r"\$name|\$id|\s+|.")


def layout_pattern(layouts: Sequence[str], name: str = "", gap: str | None = GAP) -> str:
    """The pattern for any of these layouts, with the pattern `name` for `$name`. `gap` stands for
    their whitespace, and around braces too. With None they must be written exactly."""
    patterns = []
    for layout in layouts:
        if gap is not None:
            layout = layout.replace("{", " { ").replace("}", " }")
        written = []
        for piece in _PIECE.findall(layout):
            if piece.isspace() and gap is not None:
                written.append(gap)
            else:
                written.append({NAME: name, ID: _ID_PATTERN}.get(piece) or escaped(piece))
        patterns.append("".join(written))
    return one_of(patterns)


@dataclass(frozen=True)
class Trigger:
    """A text that may start calls in the midst of an answer. It does only if `opening` matches
    what follows; otherwise the model merely spoke of it."""

    text: str
    opening: str
    # The layouts of what stands between `text` and the first call's arguments.
    heads: tuple[str, ...]


@dataclass(frozen=True)
class ToolFormat:
    """A reply with calls is: text, `marker`, `before`, calls joined by `between`, `after`.
    A call is one of `heads`, its arguments, and one of `tails`. We write the first of each."""

    name: str
    marker: str
    heads: tuple[str, ...]
    tails: tuple[str, ...] = ("",)
    before: str = ""
    # None if a reply has one call at most.
    between: str | None = None
    after: str = ""
    arguments: Arguments = JSON
    # Whether a call may start an answer with no marker. Its whitespace is then the model's choice.
    bare: bool = False
    # Whether a head is a tag, which models also write without the marker.
    head_is_tag: bool = False
    # Turns a client's call id into one that the model's templates accept.
    call_id: Callable[[str], str] = str

    @property
    def texts(self) -> list[str]:
        """All that it writes besides names and values."""
        fixed = [self.marker, self.before, self.between or "", self.after, *self.heads, *self.tails]
        return [*fixed, *self.arguments.texts]

    @property
    def first_heads(self) -> tuple[str, ...]:
        """The layouts from the marker to the first call's arguments."""
        return tuple(self.before + head for head in self.heads)

    @property
    def joints(self) -> tuple[str, ...]:
        """The layouts that may stand between two calls."""
        if self.between is None:
            return ()
        # Where each call has its own marker, models may break the line before it.
        joint = self.between
        if self.repeats_marker:
            joint = joint.replace("\n" + self.marker, self.marker)
            joint = joint.replace(self.marker, "\n" + self.marker)
        return (joint, "\n") if self.head_is_tag else (joint,)

    @property
    def repeats_marker(self) -> bool:
        """Whether each call has a marker of its own, so that a reply may go on after its close."""
        return self.between is not None and bool(self.marker) and self.marker in self.between

    @property
    def after_a_call(self) -> list[str]:
        """The texts with which a reply may go on after a call, whitespace aside."""
        layouts = [joint + head for joint in self.joints for head in self.heads] + [self.after]
        starts = (re.split(r"\$name|\s", each.strip())[0] for each in layouts)
        return [start for start in starts if start]

    def triggers(self, name: str) -> list[Trigger]:
        """`name` is the pattern for the name of a tool."""
        triggers = []
        if self.marker:
            # Any word counts as a name, so that the grammar can lead a wrong one to a tool's.
            start_of_name = one_of(["[A-Za-z0-9_]", name])
            opening = layout_pattern(list(map(_opening, self.first_heads)), start_of_name)
            triggers.append(Trigger(self.marker, opening, self.first_heads))
        if self.head_is_tag:
            start, _, end = self.heads[0].partition(NAME)
            triggers.append(Trigger(start, name + escaped(end + "\n"), (NAME + end,)))
        return triggers

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """From OpenAI's call objects, with their arguments decoded."""
        written = list(map(self._write_call, calls))
        runs = written if self.between is None else [self.between.join(written)]
        return "\n".join(self.marker + self.before + run + self.after for run in runs)

    def _write_call(self, call: Mapping[str, Any]) -> str:
        function = call["function"]
        given = {NAME: function["name"], ID: call.get("id", "")}
        head = _PIECE.sub(lambda piece: given.get(piece[0], piece[0]), self.heads[0])
        return head + self.arguments.write(function["arguments"]) + self.tails[0]


def _opening(layout: str) -> str:
    """A layout up to its second character that is no whitespace, or up to the name."""
    found = re.match(r"\s*(\$name|\S\s*(\$name|\S))", layout)
    assert found is not None
    return found[0]
