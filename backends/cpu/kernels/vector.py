"""A thin layer over LLVM's IR builder, so that micro-kernels read like arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from backends.cpu.kernels.isa import Isa

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
POINTER = ir.PointerType()
# Sums along a row use this many lanes on every instruction set, so their order never varies.
ROW_LANES = 16
CACHE_LINE = 64
# Adding this rounds a float to an integer, and leaves that in the low mantissa bits.
ROUNDER = 1.5 * 2**23

Operand: TypeAlias = "Value | int | float"


def vector(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes)


def _mangle(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


class Value:
    """A scalar, vector or pointer. Python numbers and scalars are broadcast to match it."""

    def __init__(self, e: Emitter, raw: Any) -> None:
        self.e = e
        self.raw = raw

    @property
    def type(self) -> Any:
        return self.raw.type

    @property
    def lanes(self) -> int:
        return int(self.type.count)

    @property
    def is_float(self) -> bool:
        return bool(getattr(self.type, "element", self.type) == F32)

    def match(self, other: Operand) -> Value:
        """Return a number or a scalar as a value of this one's type."""
        if not isinstance(other, Value):
            return self.e.constant(self.type, other)
        return other if other.type == self.type else other.splat(self.lanes)

    def _binary(self, integer: str, floating: str, other: Operand) -> Value:
        build = getattr(self.e.builder, floating if self.is_float else integer)
        return Value(self.e, build(self.raw, self.match(other).raw))

    def __add__(self, other: Operand) -> Value:
        if self.type != POINTER:
            return self._binary("add", "fadd", other)
        offset = other.raw if isinstance(other, Value) else I64(other)
        return Value(self.e, self.e.builder.gep(self.raw, [offset], source_etype=I8))

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("sdiv", "fdiv", other)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and_", "", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or_", "", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", "", other)

    def __lshift__(self, other: Value | int) -> Value:
        if isinstance(other, int) and other < 0:
            return self >> -other
        return self._binary("shl", "", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self._binary("lshr", "", other)

    def shifted_with_sign(self, bits: int) -> Value:
        return self._binary("ashr", "", bits)

    def compare(self, relation: str, other: Operand) -> Value:
        build = self.e.builder.fcmp_ordered if self.is_float else self.e.builder.icmp_signed
        return Value(self.e, build(relation, self.raw, self.match(other).raw))

    def where(self, condition: Value, otherwise: Operand) -> Value:
        """Take this value in the lanes where the condition holds, and `otherwise` elsewhere."""
        other = self.match(otherwise)
        return Value(self.e, self.e.builder.select(condition.raw, self.raw, other.raw))

    def at_least(self, floor: Operand) -> Value:
        """Take the larger of the two in each lane. NaN gives `floor`."""
        return self.where(self.compare(">", floor), floor)

    def at_most(self, ceiling: Operand) -> Value:
        return self.where(self.compare("<", ceiling), ceiling)

    def convert(self, how: str, element: Any) -> Value:
        """Apply an LLVM cast such as `sitofp` or `zext` to each lane."""
        is_vector = isinstance(self.type, ir.VectorType)
        target = vector(element, self.lanes) if is_vector else element
        return Value(self.e, getattr(self.e.builder, how)(self.raw, target))

    def view(self, kind: Any) -> Value:
        """Reinterpret the same bits as another type."""
        return Value(self.e, self.e.builder.bitcast(self.raw, kind))

    def apply(self, name: str, *others: Operand) -> Value:
        """Call an LLVM intrinsic that is overloaded on this value's type."""
        operands = [self.match(other) for other in others]
        return self.e.call(f"llvm.{name}.{_mangle(self.type)}", self.type, self, *operands)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """Return self * factor + addend, rounded once."""
        return self.apply("fmuladd", factor, addend)

    def pinned(self) -> Value:
        """Force the vector to be computed by here: LLVM reorders integer sums until they spill."""
        if self.e.isa.dot == "portable":
            return self
        signature = ir.FunctionType(self.type, [self.type])
        in_a_register = "=w,0" if self.e.isa.dot == "sdot" else "=v,0"
        return Value(self.e, self.e.builder.asm(signature, "", in_a_register, [self.raw], True))

    def splat(self, lanes: int) -> Value:
        """Repeat a scalar in each of `lanes` lanes."""
        blank = ir.Constant(vector(self.type, 1), ir.Undefined)
        single = Value(self.e, self.e.builder.insert_element(blank, self.raw, I32(0)))
        return single.pick([0] * lanes)

    def pick(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Shuffle lanes. Those of `second` are numbered after this value's."""
        mask = ir.Constant(vector(I32, len(lanes)), list(lanes))
        other = (second or self).raw
        return Value(self.e, self.e.builder.shuffle_vector(self.raw, other, mask))

    @staticmethod
    def joined(parts: Sequence[Value]) -> Value:
        """Concatenate vectors. No part may be wider than the first."""
        whole = parts[0]
        for part in parts[1:]:
            padded = part.pick([lane % part.lanes for lane in range(whole.lanes)])
            whole = whole.pick(range(whole.lanes + part.lanes), padded)
        return whole

    def lane(self, index: Value | int) -> Value:
        position = index.raw if isinstance(index, Value) else I32(index)
        return Value(self.e, self.e.builder.extract_element(self.raw, position))

    def total(self) -> Value:
        """Add the lanes as a fixed tree."""
        value = self
        while value.lanes > 1:
            lanes = value.lanes
            half = (lanes + 1) // 2
            upper = value.pick(range(half, 2 * half), value.match(0))
            value = value.pick(range(half)) + upper
        return value.lane(0)

    def largest(self) -> Value:
        value = self
        while value.lanes > 1:
            lanes = value.lanes
            half = (lanes + 1) // 2
            value = value.pick(range(half)).at_least(value.pick(range(lanes - half, lanes)))
        return value.lane(0)

    def load(self, element: Any, lanes: int | None = None) -> Value:
        """Load a scalar, or a vector of `lanes` lanes, from this pointer."""
        kind = element if lanes is None else vector(element, lanes)
        return Value(self.e, self.e.builder.load(self.raw, typ=kind, align=1))

    def store(self, value: Value) -> None:
        self.e.builder.store(value.raw, self.raw, align=1)

    def load_halves(self, lanes: int) -> Value:
        """Load float16 values as float32."""
        if self.e.isa.converts_halves:
            return self.load(F16, lanes).convert("fpext", F32)
        bits = self.load(I16, lanes).convert("zext", I32)
        # The factor moves the exponent from float16's bias to float32's.
        magnitude = ((bits & 0x7FFF) << 13).convert("bitcast", F32) * 2.0**112
        is_finite = (bits & 0x7C00).compare("!=", 0x7C00)
        unsigned = magnitude.convert("bitcast", I32)
        signed = unsigned.where(is_finite, unsigned | 0x7F800000) | ((bits & 0x8000) << 16)
        return signed.convert("bitcast", F32)

    def exp(self) -> Value:
        """Return e to the power of each lane, within 2 ulp, and exactly 0 below -87."""
        x = self.at_least(-87.0).at_most(88.0)
        shifted = x.fma(math.log2(math.e), ROUNDER)
        whole = shifted - ROUNDER
        # x - whole * log(2), with the logarithm in two parts of which the first is exact.
        rest = whole.fma(0.693359375 - math.log(2), whole.fma(-0.693359375, x))
        series = self.match(1 / math.factorial(7))
        for power in range(6, -1, -1):
            series = series.fma(rest, 1 / math.factorial(power))
        scaled = series.convert("bitcast", I32) + (shifted.convert("bitcast", I32) << 23)
        return scaled.convert("bitcast", F32).where(self.compare(">", -87.0), 0.0)

    def times_sigmoid(self, argument: Value) -> Value:
        """Return this value times the sigmoid of `argument`."""
        return self / ((argument * -1.0).exp() + 1.0)

    def sigmoid(self) -> Value:
        return self.match(1.0).times_sigmoid(self)

    def softplus(self) -> Value:
        """Return log(1 + exp(x)), with the logarithm as the series of 2 artanh."""
        small = (self.apply("fabs") * -1.0).exp()
        ratio = small / (small + 2.0)
        series = self.match(2 / 15)
        for power in range(13, 0, -2):
            series = series.fma(ratio * ratio, 2 / power)
        return series.fma(ratio, self.at_least(0.0))


# A micro-kernel's annotations give its native signature.
Pointer: TypeAlias = Value
Int: TypeAlias = Value
Float: TypeAlias = Value


class Variable:
    """A value that changes in a loop; LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._e = initial.e
        self._storage = cgutils.alloca_once(self._e.builder, initial.type, zfill=False)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._e, self._e.builder.load(self._storage))

    def set(self, value: Value) -> None:
        self._e.builder.store(value.raw, self._storage)

    def add_product(self, left: Value, right: Value) -> None:
        self.set(left.fma(right, self.get()))


class Emitter:
    """Writes one function's constants, calls and control flow."""

    def __init__(self, builder: Any, isa: Isa) -> None:
        self.builder = builder
        self.isa = isa

    def constant(self, kind: Any, number: float) -> Value:
        element = getattr(kind, "element", kind)
        scalar = element(float(number) if element == F32 else number)
        return Value(self, scalar if element is kind else ir.Constant(kind, [scalar] * kind.count))

    def floats(self, number: float, lanes: int = ROW_LANES) -> Value:
        return self.constant(vector(F32, lanes), number)

    def listed(self, numbers: Sequence[float]) -> Value:
        """Return a constant vector of these floats."""
        return Value(self, ir.Constant(vector(F32, len(numbers)), list(map(float, numbers))))

    def integers(self, numbers: Sequence[int]) -> Value:
        """Return a constant vector of these 32-bit integers."""
        return Value(self, ir.Constant(vector(I32, len(numbers)), list(numbers)))

    def stack(self, size: int) -> Value:
        """Allocate memory that lasts as long as this call of the micro-kernel."""
        memory = cgutils.alloca_once(self.builder, I8, size, zfill=False)
        memory.align = CACHE_LINE
        memory.type = POINTER  # llvmlite still gives it a typed pointer.
        return Value(self, memory)

    def lane_numbers(self, lanes: int = ROW_LANES) -> Value:
        return self.integers(range(lanes))

    def call(self, name: str, returns: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self, self.builder.call(function, [argument.raw for argument in arguments]))

    def prefetch(self, address: Value, *, near: bool = True) -> None:
        """Start reading a line into the first-level cache, or with `near=False` the second."""
        locality = 3 if near else 2
        # A read, of data.
        flags = (self.constant(I32, flag) for flag in (0, locality, 1))
        self.call("llvm.prefetch.p0", ir.VoidType(), address, *flags)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Emit a loop whose body is the `with` block, and yield its index."""
        builder = self.builder
        first = start.raw if isinstance(start, Value) else I64(start)
        last = stop.raw if isinstance(stop, Value) else I64(stop)
        entry = builder.block
        body = builder.append_basic_block("loop")
        after = builder.append_basic_block("after")
        builder.cbranch(builder.icmp_signed("<", first, last), body, after)
        builder.position_at_end(body)
        index = builder.phi(I64)
        index.add_incoming(first, entry)
        yield Value(self, index)
        following = builder.add(index, I64(step), flags=["nsw"])
        index.add_incoming(following, builder.block)
        branch = builder.cbranch(builder.icmp_signed("<", following, last), body, after)
        branch.set_metadata("llvm.loop", self._keep_rolled())
        builder.position_at_end(after)

    def _keep_rolled(self) -> Any:
        # Bodies are unrolled by hand; more of it only spills registers and slows compilation.
        module = self.builder.module
        option = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        node = ir.MDValue(module, [option], name=str(len(module.metadata)))
        node.operands = (node, option)
        return node

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Emit the `with` block under a condition."""
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def breakable(self) -> Iterator[Callable[[Value], None]]:
        """Yield a function that emits a jump to the end of the `with` block, under a condition."""
        end = self.builder.append_basic_block("end")

        def leave_if(condition: Value) -> None:
            with self.when(condition):
                self.builder.branch(end)

        yield leave_if
        self.builder.branch(end)
        self.builder.position_at_end(end)

    def cases(self, count: Value, largest: int) -> Iterator[int]:
        """Emit the loop body once for each value of `count` from 1 to `largest`."""
        for case in range(1, largest + 1):
            with self.when(count.compare("==", case)):
                yield case

    def return_now(self, value: Value) -> None:
        self.builder.ret(value.raw)
