# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Reads tiles of a weight matrix: plain floats, or the planes that `cuda.layouts` describes.

Tiles are built by joining, with no `arange` among the values. Only then does Triton decode each
weight in the thread that hands it to the tensor cores, and each scale once.
"""

import triton
import triton.language as tl

from backends.cuda import layouts

TILE_K = tl.constexpr(layouts.TILE_K)
_K_TILES_IN_A_BLOCK = tl.constexpr(layouts.K_TILES_IN_A_BLOCK)
# Bits in a float's low end are a subnormal number, so one product converts them. Its factor must
# be a float too, which leaves codes in this unit.
_UNIT = tl.constexpr(2.0**-23)
_SIGN = tl.constexpr(-(2**31))
_SIGN_AND_E2M1 = tl.constexpr(0x81C00000 - 2**32)


@triton.jit
def _subnormal(words, at: tl.constexpr, bits: tl.constexpr, start):
    """Return `start` plus the value of a field of bits, in units of `_UNIT`."""
    place: tl.constexpr = at % 16
    field = ((words >> (at - place)) & (((1 << bits) - 1) << place)).to(tl.float32, bitcast=True)
    return tl.fma(field, 2.0 ** (126 - place), start)


@triton.jit
def _code(words, at: tl.constexpr, layout: tl.constexpr, high: tl.constexpr):
    zero: tl.constexpr = -layout.zero * _UNIT
    if high and layout.low_table != 0:
        code = (words << (31 - at) & _SIGN).to(tl.float32, bitcast=True)
    elif high:
        code = _subnormal(words, at, layout.high_bits, 0.0)
    elif layout.scales == "bfloat":
        code = (words << (28 - at) >> 6 & _SIGN_AND_E2M1).to(tl.float32, bitcast=True) * 2.0**127
    elif layout.scales == "float":
        code = ((words << (24 - at) >> 27) << (words >> at & 7)).to(tl.float32)
    elif layout.low_table != 0:
        index = words >> at & (1 << layout.low_bits) - 1
        table = tl.where(index < 8, layout.low_table, layout.high_table)
        code = _subnormal((table >> (index & 7) * 8).to(tl.int32), 0, 8, zero)
    else:
        code = _subnormal(words, at, layout.low_bits, zero)
    return code


@triton.jit
def _fields(
    words,
    at: tl.constexpr,
    apart: tl.constexpr,
    end: tl.constexpr,
    layout: tl.constexpr,
    high: tl.constexpr,
):
    """Decode the codes at every `apart` bits from `at` on, along new axes."""
    if apart == end:
        codes = _code(words, at, layout, high)
    else:
        even = _fields(words, at, 2 * apart, end, layout, high)
        codes = tl.join(even, _fields(words, at + apart, 2 * apart, end, layout, high))
    return codes


@triton.jit
def _codes(plane, rows, bits: tl.constexpr, layout: tl.constexpr, high: tl.constexpr):
    # Four threads share a row, and no word may be shared by two.
    size: tl.constexpr = 16 if bits == 1 else 32
    count: tl.constexpr = TILE_K * bits // size
    if size == 16:
        plane = plane.to(tl.pointer_type(tl.int16))
    words = tl.load(plane + rows[:, None] * count + tl.arange(0, count)[None, :]).to(tl.int32)
    codes = tl.reshape(_fields(words, 0, bits, size, layout, high), (rows.shape[0], 4, 8, 2))
    return tl.reshape(tl.permute(codes, (0, 2, 1, 3)), (rows.shape[0], TILE_K))


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _byte(bits):
    return bits.to(tl.int8).to(tl.float32)


@triton.jit
def _scale(first, second, block, group: tl.constexpr, layout: tl.constexpr):
    """Decode a group's factor and offset from the words that hold the k_tile's scales."""
    at: tl.constexpr = group * layout.scale_bits
    bits = (first if at < 32 else second) >> at % 32
    offset = tl.zeros(first.shape, tl.float32)
    if layout.scales == "bfloat":
        factor = (bits << 16).to(tl.float32, bitcast=True)
    elif layout.scales == "float":
        factor = bits.to(tl.float32, bitcast=True)
    elif layout.has_blocks:
        factor = _half(block) * (layout.unit / _UNIT) * _byte(bits)
    else:
        factor = _half(bits) * (1 / _UNIT)
    if layout.scales == "two bytes":
        offset = -_half(block >> 16) * _byte(bits >> 8)
    elif layout.scales == "two halves":
        offset = _half(bits >> 16)
    return factor, offset


@triton.jit
def _scales(first, second, block, group: tl.constexpr, apart: tl.constexpr, layout: tl.constexpr):
    if apart == TILE_K // layout.group:
        factors, offsets = _scale(first, second, block, group, layout)
    else:
        even, even_offsets = _scales(first, second, block, group, 2 * apart, layout)
        odd, odd_offsets = _scales(first, second, block, group + apart, 2 * apart, layout)
        factors = tl.join(even, odd)
        offsets = tl.join(even_offsets, odd_offsets)
    return factors, offsets


@triton.jit
def _decoded(weights, rows, start, height: tl.constexpr, width: tl.constexpr, layout: tl.constexpr):
    index = tl.cast(start // TILE_K, tl.int64)
    k_tile = weights + index * (height * layout.k_tile_words)
    codes = _codes(k_tile, rows, layout.low_bits, layout, False)
    if layout.high_bits != 0:
        high = _codes(k_tile + height * layout.low_words, rows, layout.high_bits, layout, True)
        if layout.low_table != 0:
            signed = codes.to(tl.int32, bitcast=True) ^ high.to(tl.int32, bitcast=True)
            codes = signed.to(tl.float32, bitcast=True)
        else:
            codes = tl.fma(high, 2.0**layout.low_bits, codes)

    first = tl.load(k_tile + height * layout.code_words + rows)
    second = first
    block = first
    if layout.scale_words == 2:
        second = tl.load(k_tile + height * (layout.code_words + 1) + rows)
    if layout.has_blocks:
        blocks = weights + height * layout.k_tile_words * (width // TILE_K)
        block = tl.load(blocks + index // _K_TILES_IN_A_BLOCK * height + rows)
    factors, offsets = _scales(first, second, block, 0, 1, layout)
    count: tl.constexpr = rows.shape[0]
    groups: tl.constexpr = TILE_K // layout.group
    values = tl.fma(
        tl.reshape(codes, (count, groups, layout.group)),
        tl.reshape(factors, (count, groups, 1)),
        tl.reshape(offsets, (count, groups, 1)),
    )
    return tl.reshape(values, (count, TILE_K))


@triton.jit
def load_tile(
    weights, rows, start, height: tl.constexpr, width: tl.constexpr, layout: tl.constexpr
):
    """Load one k_tile of inputs from `start` on, as [row, input], with zeros past `width`."""
    if layout is None:
        columns = start + tl.arange(0, TILE_K)[None, :]
        at = weights + rows.to(tl.int64)[:, None] * width + columns
        if width // TILE_K * TILE_K == width:
            values = tl.load(at)
        else:
            values = tl.load(at, mask=columns < width, other=0.0)
    else:
        values = _decoded(weights, rows, start, height, width, layout)
    return values
