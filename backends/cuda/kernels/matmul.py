# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Matrix products.

Inputs are cut into segments whose length depends on the matrix alone. An output is one float32
chain over each segment, and those are added from first to last.

Weights are the left operand. Tensor cores want 64 rows of that, and only 16 of the other, and can
take it from the registers in which it was decoded.

The kernels turn `count` rows of `width` inputs into rows of `outputs` values. `height` is the
number of rows in the weights' planes.
"""

import triton
import triton.language as tl

from backends.cuda.kernels.formats import TILE_K, load_tile


@triton.jit
def _add_k_tile(
    total,
    input_rows,
    present,
    weights,
    weight_rows,
    start,
    height: tl.constexpr,
    width: tl.constexpr,
    layout: tl.constexpr,
):
    """Add one K tile of inputs to `total`, which is [output, row]."""
    columns = start + tl.arange(0, TILE_K)[None, :]
    mask = present[:, None]
    if width // TILE_K * TILE_K != width:
        mask &= columns < width
    inputs = tl.load(input_rows[:, None] + columns, mask=mask, other=0.0)
    tile = load_tile(weights, weight_rows, start, height, width, layout).to(inputs.dtype)
    return tl.dot(tile, tl.trans(inputs), total, input_precision="ieee")


@triton.jit
def _finish(total, bias, residual, output, first, offsets, mask, clamped):
    """Add any bias and residual, and store the result."""
    if bias is not None:
        total += tl.load(bias + clamped)[None, :]
    if residual is not None:
        total += tl.load(residual + first + offsets, mask=mask, other=0.0)
    tl.store(output + first + offsets, total, mask=mask)


@triton.jit(do_not_specialize=["count"])
def matmul(
    inputs,
    weights,
    bias,
    residual,
    output,
    partials,
    arrivals,
    count,
    outputs: tl.constexpr,
    segment: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    layout: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
):
    """Compute one tile of a product.

    With `partials`, each segment has a program of its own, and the last to end adds them up.
    `arrivals` counts, for each tile, the programs that have ended.
    """
    first_row = tl.program_id(0) * tile_rows
    rows = tl.arange(0, tile_rows)
    columns = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    # Columns past the end repeat the last one, and are not stored.
    clamped = tl.minimum(columns, outputs - 1)
    present = rows < count - first_row
    input_rows = inputs + first_row.to(tl.int64) * width + rows * width
    segments: tl.constexpr = (width + segment - 1) // segment
    zeros = tl.zeros((tile_outputs, tile_rows), tl.float32)
    earlier = zeros
    total = zeros
    begin = 0
    end = width
    if partials is not None:
        begin = tl.program_id(2) * segment
        end = tl.minimum(begin + segment, width)
    for index in range(begin // TILE_K, (end + TILE_K - 1) // TILE_K):
        start = index * TILE_K
        total = _add_k_tile(
            total, input_rows, present, weights, clamped, start, height, width, layout
        )
        if partials is None and segments > 1:  # noqa: SIM102  Known when compiling.
            if (start + TILE_K) % segment == 0:
                earlier = earlier + total
                total = zeros

    first = first_row.to(tl.int64) * outputs
    offsets = rows[:, None] * outputs + columns[None, :]
    mask = present[:, None] & (columns < outputs)[None, :]
    if partials is None:
        if segments > 1:
            total += earlier
        _finish(tl.trans(total), bias, residual, output, first, offsets, mask, clamped)
    else:
        size = count * outputs
        tl.store(partials + first + tl.program_id(2) * size + offsets, tl.trans(total), mask=mask)
        arrived = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        # One thread counts, once all have stored.
        tl.debug_barrier()
        if tl.atomic_add(arrived, 1, sem="acq_rel") == segments - 1:
            tl.debug_barrier()
            whole = tl.zeros((tile_rows, tile_outputs), tl.float32)
            for number in tl.range(segments, loop_unroll_factor=max(1, 64 // tile_rows)):
                part = partials + first + number * size + offsets
                whole += tl.load(part, mask=mask, other=0.0, cache_modifier=".cg")
            _finish(whole, bias, residual, output, first, offsets, mask, clamped)
            tl.store(arrived, 0)


@triton.jit(do_not_specialize=["capacity"])
def grouped_matmul(
    inputs,
    weights,
    bias,
    members,
    counts,
    output,
    capacity,
    copies: tl.constexpr,
    outputs: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    layout: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
):
    """Multiply each expert's members by its matrix, in one segment.

    Output row `i` comes from input row `i // copies`.
    """
    expert = tl.program_id(1)
    columns = tl.program_id(0) * tile_outputs + tl.arange(0, tile_outputs)
    clamped = expert * outputs + tl.minimum(columns, outputs - 1)
    count = tl.load(counts + expert)
    for first in range(0, count, tile_rows):
        places = first + tl.arange(0, tile_rows)
        present = places < count
        rows = tl.load(members + expert * capacity + places, mask=present, other=0).to(tl.int64)
        sources = inputs + rows // copies * width
        total = tl.zeros((tile_outputs, tile_rows), tl.float32)
        for start in range(0, width, TILE_K):
            total = _add_k_tile(
                total, sources, present, weights, clamped, start, height, width, layout
            )
        offsets = rows[:, None] * outputs + columns[None, :]
        mask = present[:, None] & (columns < outputs)[None, :]
        _finish(tl.trans(total), bias, None, output, 0, offsets, mask, clamped)
