"""Products of bfloat16 numbers, two at a time, with or without the processor's instruction."""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import binding, ir

from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import read
from backends.cpu.kernels.vector import F32, I32, Emitter, Pointer, Value

# Smaller weights, biases and activations become zero. Then no sum can be subnormal, which the
# instruction would flush and a plain multiply-add would not.
SMALLEST = 2.0**-50
# The instruction adds the odd input's product first.
ORDER = (1, 0)


def to_bfloat16(values: Value) -> Value:
    """Round to the nearest bfloat16, ties to even, and keep it in the high half of each word."""
    bits = values.convert("bitcast", I32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    kept = nearest.where(values.apply("fabs").compare(">=", SMALLEST), 0)
    return kept.where(values.compare("==", values), 0x7FC00000)


def add_pair_products(sums: Value, left: Value, right: Value) -> Value:
    """Emit vdpbf16ps as assembly: llvmlite has no bfloat type for the intrinsic."""
    binding.initialize_native_asmparser()
    signature = ir.FunctionType(sums.type, [sums.type, left.type, right.type])
    operands = [sums.raw, left.raw, right.raw]
    raw = sums.e.builder.asm(signature, "vdpbf16ps $3, $2, $0", "=v,0,v,v", operands, False)
    return Value(sums.e, raw)


@microkernel
def add_both_ways(e: Emitter, variant: Variant, trial: Pointer) -> None:
    """Compute one trial by the instruction, and by plain multiply-adds."""
    lanes = e.isa.lanes
    left, right = ((trial + 4 * lanes * index).load(I32, lanes) for index in (0, 1))
    plain = (trial + 8 * lanes).load(F32, lanes)
    trial.store(add_pair_products(plain, left, right))
    for index in ORDER:
        plain = left.bfloat16(index).fma(right.bfloat16(index), plain)
    (trial + 4 * lanes).store(plain)


class TrialArguments(NamedTuple):
    """Trials of whether the instruction rounds as multiply-adds do.

    A trial is a vector each of left pairs, right pairs and sums. The two results replace the pairs.
    """

    trials: int
    trial_count: int


def try_instruction(variant: Variant) -> Kernel:
    tag = str(variant)
    trial_bytes = 12 * variant.isa.lanes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(TrialArguments, arguments)
        for trial in range(args.trial_count):
            add_both_ways(tag, args.trials + trial * trial_bytes)

    return kernel
