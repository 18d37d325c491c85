"""Atomics, calls through a pointer and the few C library calls that the executor needs."""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from backends.cpu.kernels.vector import I32, I64


def _on_integers(emit: Callable[..., Any]) -> Callable[..., int]:
    """Make `emit(builder, *int64 values)`, which returns one, callable from numba."""

    def resolve(_: Any, *arguments: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), arguments, strict=True)
            integers = [context.cast(builder, value, kind, types.int64) for value, kind in given]
            return emit(builder, *integers)

        return types.int64(types.StarArgTuple.from_types(arguments)), lower

    resolve.__name__ = emit.__name__
    return cast(Callable[..., int], intrinsic(resolve))


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _cell(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@_on_integers
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_cell(builder, address), "acquire", 8)


@_on_integers
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", _cell(builder, address), amount, "acq_rel")


@_on_integers
def atomic_swap(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", _cell(builder, address), value, "acq_rel")


@_on_integers
def compare_and_swap(builder: Any, address: Any, expected: Any, value: Any) -> Any:
    outcome = builder.cmpxchg(_cell(builder, address), expected, value, "acq_rel", "acquire")
    return builder.zext(builder.extract_value(outcome, 1), I64)


@_on_integers
def call_kernel(builder: Any, address: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)
    return I64(0)


@_on_integers
def back_off(builder: Any, give_up_core: Any) -> Any:
    with builder.if_else(builder.icmp_signed("!=", give_up_core, I64(0))) as (then, otherwise):
        with then:
            _call(builder, "sched_yield", I32)
        with otherwise:
            if platform.machine() == "x86_64":
                _call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    return I64(0)


@_on_integers
def read_pipe(builder: Any, pipe: Any, address: Any, size: Any) -> Any:
    return _call(builder, "read", I64, builder.trunc(pipe, I32), _cell(builder, address), size)


@_on_integers
def write_pipe(builder: Any, pipe: Any, address: Any, size: Any) -> Any:
    return _call(builder, "write", I64, builder.trunc(pipe, I32), _cell(builder, address), size)
