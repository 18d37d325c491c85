"""Rules for the members of an object: in the schema's order, or in any order and each once."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from backends.chat.grammars.lark import Rules, either
from backends.chat.schemas import UnsupportedSchemaError

# A rule's parameter has 64 bits. Each named member gets one, unless a counter needs the top ones.
_BITS = 64
_BITS_BESIDE_A_COUNTER = 48
_COUNTER = "[48:64]"
# llguidance recurses over a chain of rules, and a few thousand overflow its stack.
_LONGEST_CHAIN = 500
# llguidance refuses a rule with a parameter that it never reads, so even these read it.
_ALWAYS = "ge(_, 0)"
_NEVER = "lt(_, 0)"


@dataclass(frozen=True)
class Member:
    """A key and its value, with what follows. Some values end only where that begins."""

    with_separator: str
    with_close: str
    is_required: bool = False


@dataclass(frozen=True)
class Members:
    """The members that an object may have."""

    named: Sequence[Member]
    # Those with keys that the schema does not list. Nothing keeps such a key from coming twice.
    others: Sequence[Member]
    # How many members that are not required there must be, and may be.
    min_count: int = 0
    max_count: int | None = None
    # Whether the `others` may come only once all required members have.
    others_wait: bool = False

    @property
    def may_be_empty(self) -> bool:
        return self.min_count == 0 and not any(member.is_required for member in self.named)

    @property
    def is_counted(self) -> bool:
        return self.min_count > 0 or self.max_count is not None


def in_order(rules: Rules, members: Members) -> str | None:
    """Return the rule for one member or more in the schema's order, and the close.

    It is None if there can be no member.
    """
    if members.is_counted and not all(member.is_required for member in members.named):
        raise UnsupportedSchemaError("minProperties")
    if len(members.named) > _LONGEST_CHAIN:
        raise UnsupportedSchemaError("properties")
    rest = _unnamed_run(rules, members)
    may_close = members.min_count == 0
    for member in reversed(members.named):
        alternatives = [f"{member.with_separator} {rest}"] if rest else []
        if may_close:
            alternatives.append(member.with_close)
        if rest and not member.is_required:
            alternatives.append(rest)
        rest = rules.rule(either(alternatives))
        may_close = may_close and not member.is_required
    return rest


def _unnamed_run(rules: Rules, members: Members) -> str | None:
    """Return the rule for one or more of the members that have no name."""
    if not members.others or members.max_count == 0:
        return None
    min_count = max(0, members.min_count - 1)
    max_count = "" if members.max_count is None else members.max_count - 1
    last = either(member.with_close for member in members.others)
    if max_count == 0:
        return rules.rule(last)
    earlier = either(member.with_separator for member in members.others)
    return rules.rule(f"{earlier}{{{min_count},{max_count}}} {last}")


def in_any_order(rules: Rules, members: Members) -> str | None:
    """Return the rule for one member or more in any order, and the close.

    It is None if there can be no member.
    """
    if not members.named:
        return _unnamed_run(rules, members)
    return _AnyOrder(rules, members).write()


class _Kind(enum.Enum):
    REQUIRED = enum.auto()
    # Required, and left without a bit. These come in their order, which the counter follows.
    QUEUED = enum.auto()
    OPTIONAL = enum.auto()


class _AnyOrder:
    """Writes a rule whose parameter has a bit for each member that has come.

    llguidance expands it only as far as a reply goes, so its size grows with the members and not
    with their orders. Required members get the first bits. Each alternative's condition looks
    ahead, so that no reply is led where it cannot end.
    """

    def __init__(self, rules: Rules, members: Members) -> None:
        self._rules = rules
        self._members = members
        required = [member for member in members.named if member.is_required]
        optional = [member for member in members.named if not member.is_required]
        needs_counter = members.is_counted or len(required) > _BITS
        bits = _BITS_BESIDE_A_COUNTER if needs_counter else _BITS
        self._required = required[:bits]
        self._queued = required[bits:]
        self._optional = optional[: bits - len(self._required)]
        if self._queued and members.is_counted:
            raise UnsupportedSchemaError("minProperties")
        # Members that have no bit and may come again, each with the condition for that.
        self._untracked = [(member, _ALWAYS) for member in optional[len(self._optional) :]]
        others_are_due = self._complete_after(_Kind.OPTIONAL) if members.others_wait else _ALWAYS
        self._untracked += [(member, others_are_due) for member in members.others]
        self._alternatives: list[str] = []

    def write(self) -> str | None:
        if self._members.max_count == 0 and not self._required:
            return None
        name = self._rules.new_name("members")
        for bit, member in enumerate(self._required):
            self._add(member, _Kind.REQUIRED, f"bit_clear({bit})", f"{name}::set_bit({bit})")
        for place, member in enumerate(self._queued):
            self._add(member, _Kind.QUEUED, f"eq({_COUNTER}, {place})", f"{name}::incr({_COUNTER})")
        if self._members.is_counted:
            self._write_counted(name)
        else:
            self._write_uncounted(name)
        return f"{name}::0"

    def _write_counted(self, name: str) -> None:
        counted = f"{name}_counted"
        self._add_optional(counted)
        for member, condition in self._untracked:
            self._add(member, _Kind.OPTIONAL, condition, f"{counted}::_")
        self._rules.define(f"{counted}::_", f"{name}::incr({_COUNTER})")
        self._rules.define(f"{name}::_", *self._alternatives)

    def _write_uncounted(self, name: str) -> None:
        self._add_optional(name)
        for member, condition in self._untracked:
            self._add(member, _Kind.OPTIONAL, condition, rest=None)
        self._rules.define(f"{name}_next::_", *self._alternatives)
        # Loops, since the parser's work for a recursion grows with the square of its depth.
        loops = []
        for condition in dict.fromkeys(own for _, own in self._untracked):
            due = (member for member, own in self._untracked if own in (condition, _ALWAYS))
            repeated = either(member.with_separator for member in due)
            loops.append(f"{repeated}+ {name}_next::_ %if {condition}")
        self._rules.define(f"{name}::_", f"{name}_next::_", *loops)

    def _add_optional(self, rest: str) -> None:
        for bit, member in enumerate(self._optional, len(self._required)):
            self._add(member, _Kind.OPTIONAL, f"bit_clear({bit})", f"{rest}::set_bit({bit})")

    def _add(self, member: Member, kind: _Kind, condition: str, rest: str | None) -> None:
        """Add the member as the last one and, if there is a `rest`, as one before that."""
        min_count = self._members.min_count
        max_count = self._members.max_count
        # Only optional members are counted.
        added = 1 if kind is _Kind.OPTIONAL else 0
        if added and max_count is not None:
            condition = _all(condition, f"lt({_COUNTER}, {max_count})")
        is_complete = self._complete_after(kind)
        has_enough = f"ge({_COUNTER}, {min_count - added})" if min_count > added else _ALWAYS
        self._alternatives.append(
            f"{member.with_close} %if {_all(condition, is_complete, has_enough)}"
        )
        if rest:
            may_go_on = f"or(not({is_complete}), {self._room_after(added)})"
            self._alternatives.append(
                f"{member.with_separator} {rest} %if {_all(condition, may_go_on)}"
            )

    def _complete_after(self, kind: _Kind) -> str:
        """Return the condition that no required member is missing after one of this kind."""
        conditions = []
        if self._required:
            count = len(self._required)
            earlier = count - 1 if kind is _Kind.REQUIRED else count
            conditions.append(f"bit_count_eq([0:{count}], {earlier})")
        if self._queued:
            count = len(self._queued)
            earlier = count - 1 if kind is _Kind.QUEUED else count
            conditions.append(f"eq({_COUNTER}, {earlier})")
        return _all(*conditions)

    def _room_after(self, added: int) -> str:
        """Return the condition that an optional member may follow `added` more of them."""
        conditions = []
        if not self._untracked:
            first = len(self._required)
            count = len(self._optional)
            if count <= added:
                return _NEVER
            conditions.append(f"bit_count_lt([{first}:{first + count}], {count - added})")
        max_count = self._members.max_count
        if max_count is not None:
            if max_count <= added:
                return _NEVER
            conditions.append(f"lt({_COUNTER}, {max_count - added})")
        return _all(*conditions)


def _all(*conditions: str) -> str:
    needed = [condition for condition in conditions if condition != _ALWAYS]
    if not needed:
        return _ALWAYS
    return functools.reduce("and({}, {})".format, needed)
