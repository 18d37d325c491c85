"""The ops with a recurrent state."""

from __future__ import annotations

from backends.cpu.kernels import recurrence as kernels
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.recorder import BYTES_PER_NS, VALUES_PER_NS, DecoderRecorder
from backends.cpu.program import Cost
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
    recorder: DecoderRecorder,
    op: ops.DeltaRule,
    queries: Rows,
    keys: Rows,
    values: Rows,
    decays: Rows,
    strengths: Rows,
) -> Rows:
    output = recorder.new(op.width, values.rowset, fills_padding=False)
    strip = kernels.strip_width(op.value_dim)
    arguments = kernels.DeltaArguments(
        *recorder.batch.runs.addresses,
        *recorder.cache.places[op],
        queries=queries.address,
        keys=keys.address,
        key_stride=keys.stride,
        values=values.address,
        output=output.address,
        stride=output.stride,
        decays=decays.address,
        strengths=strengths.address,
        gate_stride=decays.stride,
        rates=recorder.weights.vector(op.rates),
        biases=recorder.weights.vector(op.biases),
        heads=op.heads,
        key_heads=op.key_heads,
        tiled=op.tiled,
        strips=op.value_dim // strip,
    )
    # Each task prepares its head's tokens, so a head is cut only where threads would idle.
    tasks = op.heads
    if recorder.batch.divisions.leaves_idle(op.heads):
        tasks *= arguments.strips
    recorder.need_scratch(values.rowset.capacity * kernels.TOKEN_BYTES)
    recorder.program.call(
        kernels.delta_rule,
        Variant(recorder.isa, head_dim=op.key_dim, strip_width=strip),
        arguments,
        arguments.chains,
        Cost.long(tasks),
        reads=[rows.buffer for rows in (queries, keys, values, decays, strengths)],
        writes=[output.buffer],
    )
    recorder.note_cache_write()
    return output
