"""Turns micro-kernels into numba intrinsics, and kernels into cached native functions."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from backends.cpu.kernels.formats import FORMATS, WeightFormat
from backends.cpu.kernels.isa import ISAS, Isa
from backends.cpu.kernels.vector import F32, I64, POINTER, Emitter, Value

F = TypeVar("F", bound=Callable[..., Any])
# (address of the arguments, task, number of tasks, address of this thread's scratch memory)
Kernel: TypeAlias = Callable[[int, int, int, int], None]

_NUMBA_TYPES = {"Pointer": types.int64, "Int": types.int64, "Float": types.float32}
_LLVM_TYPES = {"Pointer": POINTER, "Int": I64, "Float": F32, "None": ir.VoidType()}


@dataclass(frozen=True)
class Variant:
    """What a kernel is specialised for. It travels through numba as a string literal."""

    isa: Isa
    layout: WeightFormat = FORMATS["F32"]
    head_dim: int = 0
    # Whatever else one kind of kernel is compiled for.
    form: str = ""
    cache_bits: int = 16

    def __str__(self) -> str:
        layout = f"{self.layout.name}+{self.layout.activation_bits}+{self.layout.rounds_floats:d}"
        return f"{self.isa.name}+{layout}+{self.head_dim}+{self.form}+{self.cache_bits}"

    @staticmethod
    def parse(text: str) -> Variant:
        isa, name, bits, rounds, head_dim, form, cache_bits = text.split("+")
        layout = replace(FORMATS[name], activation_bits=int(bits), rounds_floats=rounds == "1")
        return Variant(ISAS[isa], layout, int(head_dim), form, int(cache_bits))


def define(emit: Callable[..., Value | None], variant: Variant, module: Any) -> Any:
    """Add a micro-kernel to an LLVM module as a function, unless it is there already."""
    name = f"{emit.__name__}+{variant}"
    if name not in module.globals:
        *parameters, returns = (_LLVM_TYPES[kind] for kind in _kinds(emit))
        function = ir.Function(module, ir.FunctionType(returns, parameters), name)
        e = Emitter(ir.IRBuilder(function.append_basic_block()), variant.isa)
        result = emit(e, variant, *(Value(e, argument) for argument in function.args))
        e.builder.ret_void() if result is None else e.return_now(result)
    return module.globals[name]


def _kinds(emit: Callable[..., Value | None]) -> list[str]:
    return list(inspect.get_annotations(emit).values())[2:]


def microkernel(emit: Callable[..., Value | None]) -> Callable[..., Any]:
    """Make `emit(emitter, variant, *values)` callable from numba as `emit(tag, *numbers)`."""
    *parameters, returns = _kinds(emit)
    wanted = [_NUMBA_TYPES[kind] for kind in parameters]

    def resolve(_: Any, tag: Any, *arguments: Any) -> Any:
        if not isinstance(tag, types.StringLiteral):
            return None

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            function = define(emit, Variant.parse(tag.literal_value), builder.module)
            function.linkage = "internal"
            passed = [builder.extract_value(values[1], index) for index in range(len(arguments))]
            given = zip(passed, arguments, wanted, strict=True)
            numbers = [context.cast(builder, *each) for each in given]
            native = [
                builder.inttoptr(number, POINTER) if kind == "Pointer" else number
                for number, kind in zip(numbers, parameters, strict=True)
            ]
            result = builder.call(function, native)
            return context.get_dummy_value() if returns == "None" else result

        result_type = _NUMBA_TYPES.get(returns, types.void)
        return result_type(tag, types.StarArgTuple.from_types(arguments)), lower

    resolve.__name__ = emit.__name__
    wrapped = intrinsic(prefer_literal=True)(resolve)
    wrapped.emit = emit
    return cast(Callable[..., Any], wrapped)


def helper(function: F) -> F:
    """Scalar code that kernels call."""
    return cast(F, numba.njit(error_model="numpy")(function))


def inlined_helper(function: F) -> F:
    """A helper that passes a variant's tag on, which must stay a literal."""
    return cast(F, numba.njit(error_model="numpy", inline="always")(function))


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@functools.cache
def compile_kernel(build: Callable[[Variant], Kernel], variant: Variant) -> Any:
    """Compile a kernel, or load it from numba's disk cache. The result has an `address`."""
    function = build(variant)
    # numba's cache watches only the function's own file, so the name covers the others.
    function.__qualname__ = f"{build.__name__}+{variant}+{_source_digest()}"
    signature = types.void(*[types.int64] * 4)
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # No cache folder is writable, or its disk is full.
        return numba.cfunc(signature, error_model="numpy")(function)
