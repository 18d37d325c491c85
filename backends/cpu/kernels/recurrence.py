"""Kernels with a state. They go token by token in one order, for prompts too.

A run's first token reads the state from one slot and writes it to another, and the rest update it
there. So a snapshot, or the state before a drafted token, costs no copy. The table of chains has
the number of slices, and then the number of each slice's first run and of the run after the last.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import int64s, read, share
from backends.cpu.kernels.vector import (
    CACHE_LINE,
    F32,
    ROW_LANES,
    Emitter,
    Int,
    Pointer,
    Value,
    Variable,
)

CHANNELS_AT_ONCE = 128
# For each row of a step, in scratch memory: a head's decay, and two numbers that its rule needs.
TOKEN_BYTES = 12
_WIDEST_STRIP = 32
# The rules by which a matrix is updated, as a variant's `function`.
DELTA_RULE = "delta_rule"
SELECTIVE_SCAN = "selective_scan"


class Run(NamedTuple):
    """Rows that take a sequence's state from the slot `source` to the slot `target`."""

    first_row: int
    end_row: int
    source: int
    target: int


RUN_BYTES = 8 * len(Run._fields)


@microkernel
def convolve_row(
    e: Emitter,
    variant: Variant,
    source: Pointer,
    taps: Pointer,
    bias: Pointer,
    before: Pointer,
    after: Pointer,
    output: Pointer,
    stride: Int,
    size: Int,
    then_silu: Int,
) -> None:
    """Convolve some channels of one token. The state is the last inputs, oldest first."""
    earlier = range(variant.taps - 1)
    with e.loop(0, size, 4 * ROW_LANES) as at:
        inputs = [(before + stride * tap + at).load(F32, ROW_LANES) for tap in earlier]
        inputs.append((source + at).load(F32, ROW_LANES))
        total = (bias + at).load(F32, ROW_LANES)
        for tap, values in enumerate(inputs):
            total = values.fma((taps + stride * tap + at).load(F32, ROW_LANES), total)
        for tap in earlier:
            (after + stride * tap + at).store(inputs[tap + 1])
        (output + at).store(total.times_sigmoid(total).where(then_silu.compare("!=", 0), total))


class ConvolveArguments(NamedTuple):
    chains: int
    runs: int
    states: int
    state_stride: int
    source: int
    taps: int
    bias: int
    output: int
    stride: int
    then_silu: int


def convolve(variant: Variant) -> Kernel:
    tag = str(variant)
    part_bytes = 4 * CHANNELS_AT_ONCE

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(ConvolveArguments, arguments)
        chains = int64s(args.chains)
        parts = (args.stride + part_bytes - 1) // part_bytes
        start, stop = share(chains[0] * parts, task, tasks)
        for unit in range(start, stop):
            chain = unit // parts
            at = unit % parts * part_bytes
            for number in range(chains[chain + 1], chains[chain + 2]):
                run = read(Run, args.runs + number * RUN_BYTES)
                slot = run.source
                for row in range(run.first_row, run.end_row):
                    convolve_row(
                        tag,
                        args.source + row * args.stride + at,
                        args.taps + at,
                        args.bias + at,
                        args.states + slot * args.state_stride + at,
                        args.states + run.target * args.state_stride + at,
                        args.output + row * args.stride + at,
                        args.stride,
                        min(part_bytes, args.stride - at),
                        args.then_silu,
                    )
                    slot = run.target

    return kernel


def strip_width(value_dim: int) -> int:
    """Return the width of the strips of columns in which a head's matrix is stored.

    A strip fits the first-level cache. Columns do not mix, so the width changes no result.
    """
    return max(width for width in range(1, _WIDEST_STRIP + 1) if value_dim % width == 0)


@microkernel
def prepare_token(
    e: Emitter,
    variant: Variant,
    query: Pointer,
    key: Pointer,
    decay: Pointer,
    strength: Pointer,
    rate: Pointer,
    bias: Pointer,
    token: Pointer,
) -> None:
    """Write the three numbers of a token that all of a head's strips need."""
    step = (decay.load(F32) + bias.load(F32)).softplus()
    token.store((step * rate.load(F32)).exp())
    if variant.function == SELECTIVE_SCAN:
        (token + 4).store(step)
        (token + 8).store(strength.load(F32))
        return
    (token + 4).store(strength.load(F32).sigmoid())
    (token + 8).store((query.load(F32, variant.head_dim) * key.load(F32, variant.head_dim)).total())


@microkernel
def update_strip(
    e: Emitter,
    variant: Variant,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    token: Pointer,
    before: Pointer,
    after: Pointer,
    following: Pointer,
    output: Pointer,
) -> None:
    """Apply one token to one strip of a head's matrix, and write that part of the result."""
    rule = _scan if variant.function == SELECTIVE_SCAN else _delta_rule
    output.store(rule(variant, query, key, value, token, _Strip(before, after, following)))


class _Strip(NamedTuple):
    """Where a strip is read and written, and what to prefetch meanwhile."""

    before: Pointer
    after: Pointer
    following: Pointer

    def rows(self, variant: Variant, *, prefetches: bool) -> Iterator[tuple[Int, Int]]:
        """Emit a loop over the rows, and yield each one's offset in a key and in the strip."""
        e = self.before.e
        row_bytes = 4 * variant.strip_width
        together = 4 if variant.head_dim % 4 == 0 else 1
        with e.loop(0, variant.head_dim, together) as first:
            for unrolled in range(together):
                at = (first + unrolled) * row_bytes
                for line in range(0, row_bytes if prefetches else 0, CACHE_LINE):
                    e.prefetch(self.following + at + line, near=False)
                yield (first + unrolled) * 4, at


def _scan(
    variant: Variant, query: Pointer, key: Pointer, value: Pointer, token: Pointer, strip: _Strip
) -> Value:
    width = variant.strip_width
    decay, step, skip = ((token + at).load(F32) for at in (0, 4, 8))
    values = value.load(F32, width)
    written = values * step
    answered = Variable(values * skip)
    for in_key, at in strip.rows(variant, prefetches=True):
        row = (strip.before + at).load(F32, width).fma(decay, written * (key + in_key).load(F32))
        (strip.after + at).store(row)
        answered.add_product(row, (query + in_key).load(F32))
    return answered.get()


def _delta_rule(
    variant: Variant, query: Pointer, key: Pointer, value: Pointer, token: Pointer, strip: _Strip
) -> Value:
    """One pass over the old matrix gives the value that the key recalls, and most of the result."""
    e = query.e
    width = variant.strip_width
    decay, strength, overlap = ((token + at).load(F32) for at in (0, 4, 8))
    recalled = Variable(e.floats(0.0, width))
    answered = Variable(e.floats(0.0, width))
    for in_key, at in strip.rows(variant, prefetches=False):
        row = (strip.before + at).load(F32, width)
        recalled.add_product(row, (key + in_key).load(F32))
        answered.add_product(row, (query + in_key).load(F32))

    change = (value.load(F32, width) - recalled.get() * decay) * strength
    for in_key, at in strip.rows(variant, prefetches=True):
        learnt = change * (key + in_key).load(F32)
        (strip.after + at).store((strip.before + at).load(F32, width).fma(decay, learnt))
    return answered.get().fma(decay, change * overlap)


class MemoryArguments(NamedTuple):
    chains: int
    runs: int
    states: int
    state_stride: int
    queries: int
    keys: int
    key_stride: int
    values: int
    output: int
    stride: int
    decays: int
    decay_stride: int
    # In the scan these are the skips, with a stride of 0.
    strengths: int
    strength_stride: int
    rates: int
    biases: int
    heads: int
    key_heads: int
    tiled: int
    strips: int


def update_matrices(variant: Variant) -> Kernel:
    """Build the kernel of either rule. The variant's `head_dim` is a key's."""
    tag = str(variant)
    key_bytes = 4 * variant.head_dim
    column_bytes = 4 * variant.strip_width
    strip_bytes = variant.head_dim * column_bytes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(MemoryArguments, arguments)
        chains = int64s(args.chains)
        start, stop = share(chains[0] * args.heads * args.strips, task, tasks)
        for unit in range(start // args.strips, (stop + args.strips - 1) // args.strips):
            chain, head = divmod(unit, args.heads)
            first_strip = head * args.strips + max(start - unit * args.strips, 0)
            end_strip = head * args.strips + min(stop - unit * args.strips, args.strips)
            key_head = head % args.key_heads if args.tiled else head * args.key_heads // args.heads
            queries = args.queries + key_head * key_bytes
            keys = args.keys + key_head * key_bytes
            for number in range(chains[chain + 1], chains[chain + 2]):
                run = read(Run, args.runs + number * RUN_BYTES)
                for row in range(run.first_row, run.end_row):
                    prepare_token(
                        tag,
                        queries + row * args.key_stride,
                        keys + row * args.key_stride,
                        args.decays + row * args.decay_stride + 4 * head,
                        args.strengths + row * args.strength_stride + 4 * head,
                        args.rates + 4 * head,
                        args.biases + 4 * head,
                        scratch + row * TOKEN_BYTES,
                    )
                for strip in range(first_strip, end_strip):
                    in_slot = args.states + strip * strip_bytes
                    before = in_slot + run.source * args.state_stride
                    after = in_slot + run.target * args.state_stride
                    for row in range(run.first_row, run.end_row):
                        at = row * args.stride + strip * column_bytes
                        update_strip(
                            tag,
                            queries + row * args.key_stride,
                            keys + row * args.key_stride,
                            args.values + at,
                            scratch + row * TOKEN_BYTES,
                            before,
                            after,
                            before + strip_bytes if row == run.first_row else before,
                            args.output + at,
                        )
                        before = after

    return kernel
