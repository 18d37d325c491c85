"""Rules for the members of an object: in the schema's order, or in any order and each once."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from backends.chat.grammars.lark import Rules, either
from backends.chat.schemas import TangledSchemaError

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
    named: Sequence[Member]
    # Those with keys that the schema does not list. Nothing keeps such a key from coming twice.
    others: Sequence[Member]
    # How many members that are not required there must be, and may be.
    least: int = 0
    most: int | None = None
    # Whether the `others` may come only once all required members have.
    others_wait: bool = False

    @property
    def may_be_empty(self) -> bool:
        return self.least == 0 and not any(each.is_required for each in self.named)

    @property
    def is_counted(self) -> bool:
        return self.least > 0 or self.most is not None


def in_order(rules: Rules, members: Members) -> str | None:
    """The rule for one member or more, and the close. None if there can be no member."""
    if members.is_counted and not all(each.is_required for each in members.named):
        raise TangledSchemaError("minProperties")
    if len(members.named) > _LONGEST_CHAIN:
        raise TangledSchemaError("properties")
    rest = _run(rules, members)
    may_close = members.least == 0
    for member in reversed(members.named):
        ways = [f"{member.with_separator} {rest}"] if rest else []
        if may_close:
            ways.append(member.with_close)
        if rest and not member.is_required:
            ways.append(rest)
        rest = rules.rule(either(ways))
        may_close = may_close and not member.is_required
    return rest


def _run(rules: Rules, members: Members) -> str | None:
    """The rule for one or more of the members that have no name."""
    if not members.others or members.most == 0:
        return None
    least = max(0, members.least - 1)
    most = "" if members.most is None else members.most - 1
    last = either(each.with_close for each in members.others)
    if most == 0:
        return rules.rule(last)
    earlier = either(each.with_separator for each in members.others)
    return rules.rule(f"{earlier}{{{least},{most}}} {last}")


def in_any_order(rules: Rules, members: Members) -> str | None:
    """The rule for one member or more, and the close. None if there can be no member."""
    return _AnyOrder(rules, members).write() if members.named else _run(rules, members)


class _Sort(enum.Enum):
    REQUIRED = enum.auto()
    # Required, and left without a bit. These come in their order, which the counter follows.
    QUEUED = enum.auto()
    OPTIONAL = enum.auto()


class _AnyOrder:
    """Writes a rule whose parameter has a bit for each member that has come. llguidance expands it
    only as far as a reply goes, so its size grows with the members and not with their orders.

    Required members get the first bits. Each alternative's condition looks ahead, so that no reply
    is led where it cannot end.
    """

    def __init__(self, rules: Rules, members: Members) -> None:
        self._rules = rules
        self._members = members
        required = [each for each in members.named if each.is_required]
        optional = [each for each in members.named if not each.is_required]
        needs_counter = members.is_counted or len(required) > _BITS
        bits = _BITS_BESIDE_A_COUNTER if needs_counter else _BITS
        self._required = required[:bits]
        self._queued = required[bits:]
        self._optional = optional[: bits - len(self._required)]
        if self._queued and members.is_counted:
            raise TangledSchemaError("minProperties")
        # Members that have no bit and may come again, each with the condition for that.
        self._untracked = [(each, _ALWAYS) for each in optional[len(self._optional) :]]
        others_are_due = self._complete_after(_Sort.OPTIONAL) if members.others_wait else _ALWAYS
        self._untracked += [(each, others_are_due) for each in members.others]
        self._ways: list[str] = []

    def write(self) -> str | None:
        if self._members.most == 0 and not self._required:
            return None
        name = self._rules.new_name("members")
        for bit, member in enumerate(self._required):
            self._add(member, _Sort.REQUIRED, f"bit_clear({bit})", f"{name}::set_bit({bit})")
        for place, member in enumerate(self._queued):
            self._add(member, _Sort.QUEUED, f"eq({_COUNTER}, {place})", f"{name}::incr({_COUNTER})")
        if self._members.is_counted:
            self._write_counted(name)
        else:
            self._write_uncounted(name)
        return f"{name}::0"

    def _write_counted(self, name: str) -> None:
        counted = f"{name}_counted"
        self._add_optional(counted)
        for member, is_due in self._untracked:
            self._add(member, _Sort.OPTIONAL, is_due, f"{counted}::_")
        self._rules.define(f"{counted}::_", f"{name}::incr({_COUNTER})")
        self._rules.define(f"{name}::_", *self._ways)

    def _write_uncounted(self, name: str) -> None:
        self._add_optional(name)
        for member, is_due in self._untracked:
            self._add(member, _Sort.OPTIONAL, is_due, rest=None)
        self._rules.define(f"{name}_next::_", *self._ways)
        # Loops, since the parser's work for a recursion grows with the square of its depth.
        loops = []
        for is_due in dict.fromkeys(condition for _, condition in self._untracked):
            due = (each for each, condition in self._untracked if condition in (is_due, _ALWAYS))
            repeated = either(each.with_separator for each in due)
            loops.append(f"{repeated}+ {name}_next::_ %if {is_due}")
        self._rules.define(f"{name}::_", f"{name}_next::_", *loops)

    def _add_optional(self, rest: str) -> None:
        for bit, member in enumerate(self._optional, len(self._required)):
            self._add(member, _Sort.OPTIONAL, f"bit_clear({bit})", f"{rest}::set_bit({bit})")

    def _add(self, member: Member, sort: _Sort, is_due: str, rest: str | None) -> None:
        """Add the member as the last one and, if there is a `rest`, as one before that."""
        least, most = self._members.least, self._members.most
        added = int(sort is _Sort.OPTIONAL)
        if added and most is not None:
            is_due = _all(is_due, f"lt({_COUNTER}, {most})")
        is_complete = self._complete_after(sort)
        has_enough = f"ge({_COUNTER}, {least - added})" if least > added else _ALWAYS
        self._ways.append(f"{member.with_close} %if {_all(is_due, is_complete, has_enough)}")
        if rest:
            may_go_on = f"or(not({is_complete}), {self._room_after(added)})"
            self._ways.append(f"{member.with_separator} {rest} %if {_all(is_due, may_go_on)}")

    def _complete_after(self, sort: _Sort) -> str:
        """The condition that no required member is missing after one of this sort."""
        conditions = []
        if count := len(self._required):
            earlier = count - (sort is _Sort.REQUIRED)
            conditions.append(f"bit_count_eq([0:{count}], {earlier})")
        if self._queued:
            earlier = len(self._queued) - (sort is _Sort.QUEUED)
            conditions.append(f"eq({_COUNTER}, {earlier})")
        return _all(*conditions)

    def _room_after(self, added: int) -> str:
        """The condition that another optional member may follow, once `added` more have come."""
        conditions = []
        if not self._untracked:
            first = len(self._required)
            count = len(self._optional)
            if count <= added:
                return _NEVER
            conditions.append(f"bit_count_lt([{first}:{first + count}], {count - added})")
        if (most := self._members.most) is not None:
            if most <= added:
                return _NEVER
            conditions.append(f"lt({_COUNTER}, {most - added})")
        return _all(*conditions)


def _all(*conditions: str) -> str:
    telling = [each for each in conditions if each != _ALWAYS]
    return functools.reduce("and({}, {})".format, telling) if telling else _ALWAYS
