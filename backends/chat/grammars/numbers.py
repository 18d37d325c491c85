"""Terminals for the numbers that a schema allows.

Between bounds, llguidance's own admit no exponent, so a model that means 1e-5 would write 1. They
also admit some bounds that are exclusive. We leave only `multipleOf` to them.
"""

from __future__ import annotations

import functools
import json
import math
from collections import defaultdict
from decimal import Decimal
from typing import NamedTuple

from backends.chat.formats.patterns import one_of
from backends.chat.grammars.lark import either, matching, without
from backends.chat.schemas import Schema

_WHOLE = "(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"
INTEGER = "-?" + _WHOLE
NUMBER = INTEGER + _FRACTION + "(?:[eE][+-]?[0-9]+)?"
_INTEGER_WITH_EXPONENT = INTEGER + r"(?:[eE]\+?[0-9]{1,2})?"
_LARGEST_EXPONENT = 99


class _Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool = False

    def scaled(self, exponent: int) -> _Bound:
        return _Bound(self.value.scaleb(exponent), self.is_exclusive)

    def negated(self) -> _Bound:
        return _Bound(-self.value, self.is_exclusive)


class _Range(NamedTuple):
    low: _Bound = _Bound(Decimal("-Infinity"), is_exclusive=True)
    high: _Bound = _Bound(Decimal("Infinity"), is_exclusive=True)

    @staticmethod
    def of(option: Schema) -> _Range:
        bounds = _Range()
        for keyword, is_exclusive in (("minimum", False), ("exclusiveMinimum", True)):
            if keyword in option:
                bounds = bounds.intersection(
                    _Range(low=_Bound(_exact(option[keyword]), is_exclusive))
                )
        for keyword, is_exclusive in (("maximum", False), ("exclusiveMaximum", True)):
            if keyword in option:
                bounds = bounds.intersection(
                    _Range(high=_Bound(_exact(option[keyword]), is_exclusive))
                )
        return bounds

    @property
    def is_empty(self) -> bool:
        if self.low.value == self.high.value:
            return self.low.is_exclusive or self.high.is_exclusive
        return self.low.value > self.high.value

    def intersection(self, other: _Range) -> _Range:
        high = max(self.high.negated(), other.high.negated()).negated()
        return _Range(max(self.low, other.low), high)

    def on_multiples(self, step: Decimal) -> _Range:
        """Return the range with its bounds moved inwards to the nearest multiples."""

        def raised(bound: _Bound) -> _Bound:
            if bound.value.is_infinite():
                return bound
            steps = bound.value / step
            whole_steps = math.floor(steps) + 1 if bound.is_exclusive else math.ceil(steps)
            return _Bound(step * whole_steps)

        return _Range(raised(self.low), raised(self.high.negated()).negated())


_MANTISSAS = _Range(_Bound(Decimal("0.1")), _Bound(Decimal(1000), is_exclusive=True))


def _exact(number: float) -> Decimal:
    return Decimal(repr(number))


def spellings_of(number: float) -> list[str]:
    """Return the usual ways to write a number, such as 1e-05, 1e-5 and 0.00001."""
    if isinstance(number, int):
        return [str(number)]
    exact = _exact(number)
    spellings = {json.dumps(number), f"{exact:f}", f"{exact.normalize():f}"}
    if "e" in repr(number):
        spellings.add(f"{exact:e}")
    return sorted(spellings)


def multiples_schema(option: Schema, json_type: str) -> Schema:
    """Return an option with `multipleOf` as a schema that llguidance enforces."""
    steps = option["multipleOf"]
    schema: Schema = {"type": json_type, "allOf": [{"multipleOf": step} for step in steps]}
    bounds = _Range.of(option).on_multiples(_exact(steps[0]))
    for keyword, bound in zip(("minimum", "maximum"), bounds, strict=True):
        if bound.value.is_finite():
            schema[keyword] = float(bound.value)
    return schema


def terminals_for(option: Schema, json_type: str) -> list[str]:
    """Return the terminals for an option without `multipleOf`; none if no number fits."""
    bounds = _Range.of(option)
    if bounds == _Range():
        return [matching(_INTEGER_WITH_EXPONENT if json_type == "integer" else NUMBER)]
    if json_type == "integer":
        bounds = bounds.on_multiples(Decimal(1))
    positive = bounds.intersection(_Range(low=_Bound(Decimal(0))))
    negated = _Range(bounds.high.negated(), bounds.low.negated())
    negative = negated.intersection(_Range(low=_Bound(Decimal(0), is_exclusive=True)))
    terminals = []
    for sign, magnitudes in (("", positive), ('"-" ', negative)):
        if magnitudes.is_empty:
            continue
        plain = _without_exponent(magnitudes, json_type)
        terminals.append(sign + either([plain, *_with_exponents(magnitudes, json_type)]))
    return terminals


def _without_exponent(magnitudes: _Range, json_type: str) -> str:
    if json_type == "integer":
        # It gets no point: a model that meant 3.5 would be led on to 3.5e1.
        return f"({_between(magnitudes)} & {matching(_WHOLE)})"
    return _between(magnitudes)


@functools.lru_cache(1024)
def _with_exponents(magnitudes: _Range, json_type: str) -> list[str]:
    """Return the terminals that write a range as one of the `_MANTISSAS` and an exponent."""
    exponents = defaultdict[_Range, list[str]](list)
    smallest_exponent = 0 if json_type == "integer" else -_LARGEST_EXPONENT
    for exponent in range(smallest_exponent, _LARGEST_EXPONENT + 1):
        scaled = _Range(magnitudes.low.scaled(-exponent), magnitudes.high.scaled(-exponent))
        mantissas = scaled.intersection(_MANTISSAS)
        if json_type == "integer":
            mantissas = mantissas.on_multiples(Decimal(1))
        if not mantissas.is_empty:
            sign = "-" if exponent < 0 else r"\+?"
            exponents[mantissas].append(f"{sign}0?{abs(exponent)}")
    return [
        f"{_without_exponent(mantissas, json_type)} {matching('[eE]' + one_of(patterns))}"
        for mantissas, patterns in exponents.items()
    ]


def _between(magnitudes: _Range) -> str:
    """Return the terminal for a range's numbers, written with no sign and no exponent."""
    low, high = magnitudes
    at_least = _above(low.value, or_equal=not low.is_exclusive)
    if high.value.is_infinite():
        return at_least
    return without(at_least, [_above(high.value, or_equal=high.is_exclusive)])


def _above(bound: Decimal, *, or_equal: bool) -> str:
    """Return the terminal for the decimal numbers that are greater than a bound."""
    whole, _, fraction = f"{abs(bound):f}".partition(".")
    fraction = fraction.rstrip("0")
    # A longer whole part, or a greater digit at some place.
    patterns = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}"]
    for place, digit in enumerate(whole):
        if digit != "9":
            rest = len(whole) - place - 1
            patterns.append(f"{whole[:place]}[{int(digit) + 1}-9][0-9]{{{rest}}}{_FRACTION}")
    for place, digit in enumerate(fraction):
        if digit != "9":
            patterns.append(rf"{whole}\.{fraction[:place]}[{int(digit) + 1}-9][0-9]*")
    patterns.append(rf"{whole}\.{fraction}0*[1-9][0-9]*")
    if or_equal:
        patterns.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(?:\.0+)?")
    return matching(one_of(patterns))
