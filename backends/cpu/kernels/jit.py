"""Turns micro-kernels into numba intrinsics, and kernels into cached native functions."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from backends.cpu.kernels.formats import FORMATS, WeightFormat
from backends.cpu.kernels.isa import ISAS, Isa
from backends.cpu.kernels.pages import PageFormat
from backends.cpu.kernels.vector import F32, I64, POINTER, Emitter, Value
from backends.weights.formats import StoredFormat
from backends.weights.lora.factors import Factors

F = TypeVar("F", bound=Callable[..., Any])
# (address of the arguments, task, number of tasks, address of this thread's scratch memory)
Kernel: TypeAlias = Callable[[int, int, int, int], None]

_NUMBA_TYPES = {"Pointer": types.int64, "Int": types.int64, "Float": types.float32}
_LLVM_TYPES = {"Pointer": POINTER, "Int": I64, "Float": F32, "None": ir.VoidType()}
_SIZES = ("head_dim", "cache_bits", "rotary_pairs", "taps", "strip_width", "latent_dim")


@dataclass(frozen=True)
class Variant:
    """What a kernel is specialised for. It travels through numba as a string literal."""

    isa: Isa
    layout: WeightFormat = FORMATS["F32"]
    # The name of an elementwise function.
    function: str = ""
    head_dim: int = 0
    cache_bits: int = 16
    # The pairs of a head's dimensions that a rope turns.
    rotary_pairs: int = 0
    # Of a convolution.
    taps: int = 0
    # The columns of a delta rule's state that are updated together.
    strip_width: int = 0
    # In latent attention, the last dimensions of a key, which are its value.
    latent_dim: int = 0

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def page_format(self) -> PageFormat:
        return PageFormat(self.head_dim, self.cache_bits, self.latent_dim)

    def __str__(self) -> str:
        layout = self.layout
        names = [self.isa.name, layout.name, self.function]
        numbers = [layout.activation_bits, *(getattr(self, name) for name in _SIZES)]
        return "+".join(names + [str(number) for number in numbers])

    @staticmethod
    def parse(text: str) -> Variant:
        isa, format_name, function, *numbers = text.split("+")
        bits, *sizes = map(int, numbers)
        layout = FORMATS[format_name].widened(bits)
        return Variant(ISAS[isa], layout, function, **dict(zip(_SIZES, sizes, strict=True)))


def define(emit: Callable[..., Value | None], variant: Variant, module: Any) -> Any:
    """Add a micro-kernel to an LLVM module as a function, unless it is there already."""
    name = f"{emit.__name__}+{variant}"
    if name not in module.globals:
        *parameters, returns = (_LLVM_TYPES[kind] for kind in _kinds(emit))
        function = ir.Function(module, ir.FunctionType(returns, parameters), name)
        e = Emitter(ir.IRBuilder(function.append_basic_block()), variant.isa)
        result = emit(e, variant, *(Value(e, argument) for argument in function.args))
        if result is None:
            e.builder.ret_void()
        else:
            e.return_now(result)
    return module.globals[name]


def _kinds(emit: Callable[..., Value | None]) -> list[str]:
    """Return the annotations of a micro-kernel's values, and last that of its result."""
    return list(inspect.get_annotations(emit).values())[2:]


def microkernel(emit: Callable[..., Value | None]) -> Callable[..., Any]:
    """Make `emit(emitter, variant, *values)` callable from numba as `emit(tag, *numbers)`."""
    *parameters, returns = _kinds(emit)

    def resolve(_: Any, tag: Any, *arguments: Any) -> Any:
        if not isinstance(tag, types.StringLiteral):
            return None

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            function = define(emit, Variant.parse(tag.literal_value), builder.module)
            function.linkage = "internal"
            native = []
            for index, (given_type, kind) in enumerate(zip(arguments, parameters, strict=True)):
                passed = builder.extract_value(values[1], index)
                number = context.cast(builder, passed, given_type, _NUMBA_TYPES[kind])
                native.append(builder.inttoptr(number, POINTER) if kind == "Pointer" else number)
            result = builder.call(function, native)
            return context.get_dummy_value() if returns == "None" else result

        result_type = _NUMBA_TYPES.get(returns, types.void)
        return result_type(tag, types.StarArgTuple.from_types(arguments)), lower

    resolve.__name__ = emit.__name__
    wrapped = intrinsic(prefer_literal=True)(resolve)
    wrapped.emit = emit
    return cast(Callable[..., Any], wrapped)


def helper(function: F) -> F:
    """Compile scalar code that kernels call."""
    return cast(F, numba.njit(error_model="numpy")(function))


def inlined_helper(function: F) -> F:
    """Compile a helper that passes a variant's tag on, which must stay a literal."""
    return cast(F, numba.njit(error_model="numpy", inline="always")(function))


@functools.cache
def _source_digest() -> str:
    """Hash the files that a kernel's code is made from."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    sources += [Path(inspect.getfile(layout)) for layout in (StoredFormat, Factors)]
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
