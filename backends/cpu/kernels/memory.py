"""Raw memory for kernels: addresses are integers, and arguments are records of 64-bit fields."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast, get_type_hints

from numba import types
from numba.extending import intrinsic

from backends.cpu.kernels.jit import helper

R = TypeVar("R", bound=NamedTuple)


def _pointer_to(element: Any) -> Callable[[int], Any]:
    """Return an intrinsic that turns an address into a pointer, which kernels can index."""

    def pointer(_: Any, address: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), lower

    return cast(Callable[[int], Any], intrinsic(pointer))


int64s = _pointer_to(types.int64)
int32s = _pointer_to(types.int32)
float32s = _pointer_to(types.float32)


@functools.cache
def _field_codes(record_type: type) -> str:
    return "".join("d" if kind is float else "q" for kind in get_type_hints(record_type).values())


def to_bytes(record: NamedTuple) -> bytes:
    """Pack a record of ints and floats into 64-bit fields."""
    return struct.pack(_field_codes(type(record)), *record)


def _read(_: Any, record_class: Any, address: Any) -> Any:
    kind = record_class.instance_class
    fields = [types.float64 if code == "d" else types.int64 for code in _field_codes(kind)]
    record_type = types.BaseTuple.from_types(fields, kind)

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer_type = context.get_value_type(record_type).as_pointer()
        return builder.load(builder.inttoptr(values[1], pointer_type))

    return record_type(record_class, types.int64), lower


# read(Record, address) is the inverse of to_bytes, inside a kernel.
read: Callable[[type[R], int], R] = intrinsic(_read)


@helper
def share(count: int, task: int, tasks: int) -> tuple[int, int]:
    """Return the start and the stop of one task's part of `range(count)`."""
    return count * task // tasks, count * (task + 1) // tasks


@helper
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
