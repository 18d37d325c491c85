"""The ops with a recurrent state."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels import recurrence as kernels
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.recorder import BYTES_PER_NS, VALUES_PER_NS, DecoderRecorder
from backends.cpu.program import Buffer, Cost
from backends.cpu.rows import Rows
from backends.models import ops
from scheduler.arithmetic import ceil_div


def convolve(recorder: DecoderRecorder, op: ops.Convolve, source: Rows) -> Rows:
    output = recorder.new(op.width, source.rowset)
    arguments = kernels.ConvolveArguments(
        *recorder.batch.runs.addresses,
        *recorder.cache.places[op],
        source=source.address,
        taps=recorder.weights.vector(*op.taps),
        bias=recorder.weights.vector(op.bias) if op.bias else recorder.zeros,
        output=output.address,
        stride=output.stride,
        then_silu=op.then_silu,
    )
    recorder.program.call(
        kernels.convolve,
        Variant(recorder.isa, taps=len(op.taps)),
        arguments,
        source.rowset.units,
        Cost(
            unit_ns=op.width * len(op.taps) / VALUES_PER_NS,
            tasks_per_unit=ceil_div(op.width, kernels.CHANNELS_AT_ONCE),
            # The taps and the state come from memory.
            fixed_ns=2 * len(op.taps) * output.stride / BYTES_PER_NS,
        ),
        reads=[source.buffer],
        writes=[output.buffer],
    )
    recorder.note_cache_write()
    return output


def delta_rule(
    recorder: DecoderRecorder, op: ops.DeltaRule, strengths: Rows, **inputs: Rows
) -> Rows:
    rule = _Rule(kernels.DELTA_RULE, strengths.buffer, strengths.stride, op.tiled)
    return _update_matrices(recorder, op, rule, **inputs)


def selective_scan(recorder: DecoderRecorder, op: ops.SelectiveScan, **inputs: Rows) -> Rows:
    skips = Buffer(recorder.weights.vector(op.skips))
    rule = _Rule(kernels.SELECTIVE_SCAN, skips, stride=0, tiled=False)
    return _update_matrices(recorder, op, rule, **inputs)


class _Rule(NamedTuple):
    name: str
    # Its further number for each head, and the distance to the next row's.
    numbers: Buffer
    stride: int
    tiled: bool


def _update_matrices(
    recorder: DecoderRecorder,
    op: ops.MatrixMemory,
    rule: _Rule,
    queries: Rows,
    keys: Rows,
    values: Rows,
    decays: Rows,
) -> Rows:
    output = recorder.new(op.width, values.rowset, fills_padding=False)
    strip = kernels.strip_width(op.value_dim)
    arguments = kernels.MemoryArguments(
        *recorder.batch.runs.addresses,
        *recorder.cache.places[op],
        queries=queries.address,
        keys=keys.address,
        key_stride=keys.stride,
        values=values.address,
        output=output.address,
        stride=output.stride,
        decays=decays.address,
        decay_stride=decays.stride,
        strengths=rule.numbers.address,
        strength_stride=rule.stride,
        rates=recorder.weights.vector(op.rates),
        biases=recorder.weights.vector(op.biases),
        heads=op.heads,
        key_heads=op.key_heads,
        tiled=rule.tiled,
        strips=op.value_dim // strip,
    )
    # Each task prepares its head's tokens, so a head is cut only where threads would idle.
    tasks = op.heads
    if recorder.batch.divisions.leaves_idle(op.heads):
        tasks *= arguments.strips
    recorder.need_scratch(values.rowset.capacity * kernels.TOKEN_BYTES)
    recorder.program.call(
        kernels.update_matrices,
        Variant(recorder.isa, function=rule.name, head_dim=op.key_dim, strip_width=strip),
        arguments,
        arguments.chains,
        Cost.long(tasks),
        reads=[queries.buffer, keys.buffer, values.buffer, decays.buffer, rule.numbers],
        writes=[output.buffer],
    )
    recorder.note_cache_write()
    return output
