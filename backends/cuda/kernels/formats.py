# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Reads tiles of a weight matrix. Quantised ones stay in GGML's block layouts in memory."""

import triton
import triton.language as tl

# The shortest run of values that shares a scale in every format.
RUN = tl.constexpr(16)


@triton.jit
def _byte(at):
    return tl.load(at).to(tl.int32)


@triton.jit
def _signed_byte(at):
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _half(at):
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _small_block(row, run, lane, layout: tl.constexpr):
    half = run % 2
    if layout == "Q8_0":
        block = row + run // 2 * 34
        quants = _signed_byte(block + 2 + half * 16 + lane)
    elif layout == "Q4_0":
        block = row + run // 2 * 18
        quants = (((_byte(block + 2 + lane) >> half * 4) & 15) - 8).to(tl.float32)
    else:
        block = row + run // 2 * 22
        low = (_byte(block + 6 + lane) >> half * 4) & 15
        high = (_byte(block + 2 + half * 2 + lane // 8) >> lane % 8) & 1
        quants = ((low | high << 4) - 16).to(tl.float32)
    return _half(block) * quants


@triton.jit
def _block_with_minimums(row, run, lane, layout: tl.constexpr):
    part, column = run % 16 // 2, run % 2 * 16 + lane
    if layout == "Q4_K":
        block = row + run // 16 * 144
        quants = (_byte(block + 16 + part // 2 * 32 + column) >> part % 2 * 4) & 15
    else:
        block = row + run // 16 * 176
        low = (_byte(block + 48 + part // 2 * 32 + column) >> part % 2 * 4) & 15
        quants = low | ((_byte(block + 16 + column) >> part) & 1) << 4
    # Eight scales and eight minimums of six bits each lie in twelve bytes.
    packed = block + 4 + part % 4
    scales, minimums, rest = _byte(packed), _byte(packed + 4), _byte(packed + 8)
    scale = tl.where(part < 4, scales & 63, rest & 15 | scales >> 6 << 4).to(tl.float32)
    minimum = tl.where(part < 4, minimums & 63, rest >> 4 | minimums >> 6 << 4).to(tl.float32)
    return _half(block) * scale * quants.to(tl.float32) - _half(block + 2) * minimum


@triton.jit
def _six_bit_block(row, run, lane):
    block = row + run // 16 * 210
    half, quarter, column = run % 16 // 8, run % 8 // 2, run % 2 * 16 + lane
    low = (_byte(block + half * 64 + quarter % 2 * 32 + column) >> quarter // 2 * 4) & 15
    high = (_byte(block + 128 + half * 32 + column) >> quarter * 2) & 3
    scale = _half(block + 208) * _signed_byte(block + 192 + run % 16)
    return scale * ((low | high << 4) - 32).to(tl.float32)


@triton.jit
def load_tile(rows, start, width: tl.constexpr, tile: tl.constexpr, layout: tl.constexpr):
    """[row, `tile` values from `start` on], with zeros past `width`. `rows` holds pointers."""
    if layout == "float":
        columns = start + tl.arange(0, tile)[None, :]
        if width // tile * tile == width:
            values = tl.load(rows[:, None] + columns)
        else:
            values = tl.load(rows[:, None] + columns, mask=columns < width, other=0.0)
    else:
        wanted = start // RUN + tl.arange(0, tile // RUN)[None, :, None]
        run, lane = tl.minimum(wanted, width // RUN - 1), tl.arange(0, RUN)[None, None, :]
        if layout == "Q6_K":
            runs = _six_bit_block(rows[:, None, None], run, lane)
        elif layout == "Q4_K" or layout == "Q5_K":
            runs = _block_with_minimums(rows[:, None, None], run, lane, layout)
        else:
            runs = _small_block(rows[:, None, None], run, lane, layout)
        values = tl.reshape(tl.where(wanted == run, runs, 0.0), (rows.shape[0], tile))
    return values
