"""The description of how a model writes tool calls. The grammar and the parser both read it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backends.chat.formats.notation import JSON, Arguments
from backends.chat.formats.patterns import GAP, escaped, one_of

NAME = "$name"
ID = "$id"
_ID_PATTERN = r"[A-Za-z0-9_]{1,40}"
_LAYOUT_ITEM = re.compile(r"\$name|\$id|\s+|.")


def layout_pattern(layouts: Sequence[str], name: str = "", gap: str | None = GAP) -> str:
    """Return the pattern for any of these layouts: fixed texts that may hold `$name` and `$id`.

    `name` is the pattern for `$name`. `gap` stands for the layouts' whitespace, and around braces
    too. With None, they must be written exactly.
    """
    patterns = []
    for layout in layouts:
        if gap is not None:
            layout = layout.replace("{", " { ").replace("}", " }")
        items = _LAYOUT_ITEM.findall(layout)
        patterns.append("".join(_item_pattern(item, name, gap) for item in items))
    return one_of(patterns)


def _item_pattern(item: str, name: str, gap: str | None) -> str:
    if item.isspace() and gap is not None:
        return gap
    if item == NAME and name:
        return name
    if item == ID:
        return _ID_PATTERN
    return escaped(item)


@dataclass(frozen=True)
class Trigger:
    """A text that may start tool calls in the midst of an answer.

    It does only if `opening` matches what follows. Otherwise the model merely spoke of it.
    """

    text: str
    opening: str
    # The layouts of what stands between `text` and the first call's arguments.
    heads: tuple[str, ...]


@dataclass(frozen=True)
class ToolFormat:
    """The texts around a model's tool calls.

    A reply with calls is: text, `marker`, `before`, calls joined by `between`, `after`.
    A call is one of `heads`, its arguments, and one of `tails`. We write the first of each.
    """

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
    # What some models write in the marker's place, though their templates do not.
    other_markers: tuple[str, ...] = ()
    # Turns a client's call id into one that the model's templates accept.
    call_id: Callable[[str], str] = str

    @property
    def texts(self) -> list[str]:
        """All the texts that it writes, besides names and values."""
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
        starts = (re.split(r"\$name|\s", layout.strip())[0] for layout in layouts)
        return [start for start in starts if start]

    def triggers(self, name: str) -> list[Trigger]:
        """Return the texts that may start calls. `name` is the pattern for a tool's name."""
        triggers = []
        if self.marker:
            # Any word counts as a name, so that the grammar can lead a wrong one to a tool's.
            start_of_name = one_of(["[A-Za-z0-9_]", name])
            opening = layout_pattern(list(map(_opening, self.first_heads)), start_of_name)
            for marker in (self.marker, *self.other_markers):
                triggers.append(Trigger(marker, opening, self.first_heads))
        if self.head_is_tag:
            start, _, end = self.heads[0].partition(NAME)
            triggers.append(Trigger(start, name + escaped(end + "\n"), (NAME + end,)))
        return triggers

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Write calls as the model would, from OpenAI's objects with decoded arguments."""
        written = list(map(self._write_call, calls))
        runs = written if self.between is None else [self.between.join(written)]
        return "\n".join(self.marker + self.before + run + self.after for run in runs)

    def _write_call(self, call: Mapping[str, Any]) -> str:
        function = call["function"]
        given = {NAME: function["name"], ID: call.get("id", "")}
        head = _LAYOUT_ITEM.sub(lambda item: given.get(item[0], item[0]), self.heads[0])
        return head + self.arguments.write(function["arguments"]) + self.tails[0]


def _opening(layout: str) -> str:
    """Return a layout up to its second character that is no whitespace, or up to the name."""
    match = re.match(r"\s*(\$name|\S\s*(\$name|\S))", layout)
    assert match is not None
    return match[0]
