"""The ops with a recurrent state."""

from __future__ import annotations

from backends.cpu.kernels import recurrence as kernels
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.recorder import BYTES_PER_NS, VALUES_PER_NS, DecoderRecorder
from backends.cpu.program import Cost
from backends.cpu.rows import Rows
from backends.models import ops


def convolve(r: DecoderRecorder, op: ops.Convolve, source: Rows) -> Rows:
    output = r.new(op.width, source.rowset)
    arguments = kernels.ConvolveArguments(
        *r.batch.runs.addresses,
        *r.cache.places[op],
        source=source.address,
        taps=r.weights.vector(*op.taps),
        bias=r.weights.vector(op.bias) if op.bias else r.zeros,
        output=output.address,
        stride=output.stride,
        then_silu=op.then_silu,
    )
    r.program.call(
        kernels.convolve,
        Variant(r.isa, form=str(len(op.taps))),
        arguments,
        source.rowset.units,
        Cost(
            unit_ns=op.width * len(op.taps) / VALUES_PER_NS,
            tasks_per_unit=-(-op.width // kernels.CHANNELS_AT_ONCE),
            # The taps and the state come from memory.
            fixed_ns=2 * len(op.taps) * output.stride / BYTES_PER_NS,
        ),
        reads=[source.buffer],
        writes=[output.buffer],
    )
    return output


def delta_rule(
    r: DecoderRecorder,
    op: ops.DeltaRule,
    queries: Rows,
    keys: Rows,
    values: Rows,
    decays: Rows,
    strengths: Rows,
) -> Rows:
    output = r.new(op.width, values.rowset, fills_padding=False)
    strip = kernels.strip_width(op.value_dim)
    arguments = kernels.DeltaArguments(
        *r.batch.runs.addresses,
        *r.cache.places[op],
        queries=queries.address,
        keys=keys.address,
        key_stride=keys.stride,
        values=values.address,
        output=output.address,
        stride=output.stride,
        decays=decays.address,
        strengths=strengths.address,
        gate_stride=decays.stride,
        rates=r.weights.vector(op.rates),
        biases=r.weights.vector(op.biases),
        heads=op.heads,
        key_heads=op.key_heads,
        tiled=op.tiled,
        strips=op.value_dim // strip,
    )
    # Each task prepares its head's tokens, so a head is cut only where threads would idle.
    tasks = op.heads * (arguments.strips if r.batch.divisions.leaves_idle(op.heads) else 1)
    r.need_scratch(values.rowset.capacity * kernels.TOKEN_BYTES)
    r.program.call(
        kernels.delta_rule,
        Variant(r.isa, head_dim=op.key_dim, form=str(strip)),
        arguments,
        arguments.chains,
        Cost.long(tasks),
        reads=[each.buffer for each in (queries, keys, values, decays, strengths)],
        writes=[output.buffer],
    )
    return output
