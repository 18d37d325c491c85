"""Rearranges stored rows into the panels that `kernels.formats` describes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.cpu.kernels.formats import QUANT_BLOCK, WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.pairs import SMALLEST
from backends.weights.formats import (
    KERNEL_FORMATS,
    BitField,
    Grid,
    SixBitPairs,
    StoredFormat,
    grid_codes,
)
from backends.weights.tensors import Bytes

# An array of [stored block, entries]. The entries of one field have one size.
Field: TypeAlias = NDArray[Any]
_HALF_SIGN = np.uint16(0x8000)
_LOW_NIBBLES = 0x0F0F0F0F


def repack(rows: Bytes, layout: WeightFormat, isa: Isa, panels: Bytes) -> None:
    """Fill `panels`, an array of [panel, span, bytes]. Missing rows and inputs become zeros."""
    panel_count, spans, _ = panels.shape
    width = isa.panel_width
    stored = KERNEL_FORMATS[layout.name]
    span_bytes = QUANT_BLOCK * layout.blocks_per_header // stored.block_values * stored.block_bytes
    missing_rows = panel_count * width - len(rows)
    missing_bytes = spans * span_bytes - rows.shape[1]
    if missing_rows or missing_bytes:
        rows = np.pad(rows, ((0, missing_rows), (0, missing_bytes)))
    blocks = rows.reshape(-1, span_bytes)

    header: list[Field] = []
    if not stored.is_quantised:
        fields = [_floats(blocks, layout)]
    elif stored.group_scales:
        header = _block_factors(blocks, stored)
        fields = _group_factors(blocks, stored) + _code_words(blocks, stored, layout, isa)
    else:
        fields = _block_factors(blocks, stored) + _code_words(blocks, stored, layout, isa)

    header_bytes = layout.header_bytes * width
    _interleave(header, panels[:, :, None, :header_bytes], width)
    targets = panels[:, :, header_bytes:].reshape(panel_count, spans, layout.blocks_per_header, -1)
    _interleave(fields, targets, width)


def _interleave(fields: list[Field], target: Bytes, width: int) -> None:
    """Write the fields one after another, each entry beside those of a panel's other columns."""
    panels, spans, blocks, _ = target.shape
    offset = 0
    for field in fields:
        by_column = field.reshape(panels, width, spans, blocks, -1).transpose(0, 2, 3, 4, 1)
        size = by_column.shape[3] * width * field.itemsize
        part = target[..., offset : offset + size].view(field.dtype)
        part.reshape(by_column.shape)[...] = by_column
        offset += size


def _floats(blocks: Bytes, layout: WeightFormat) -> Field:
    if layout.name == "F16":
        return blocks.view(np.uint16)
    if layout.rounds_floats:
        halves = blocks.view(np.uint16)
        smallest = np.float32(SMALLEST).view(np.uint32) >> 16
        # A product with the mask is twice as fast as `np.where`.
        flushed: Field = halves * (halves & 0x7FFF >= smallest)
        return flushed.view(np.uint32)
    return blocks.view(np.uint32)


def _block_factors(blocks: Bytes, stored: StoredFormat) -> list[Field]:
    """Return each block's scale, and any minimum."""
    if stored.scale_type == "e8m0":
        return [blocks[:, stored.scale_at : stored.scale_at + 1]]
    scale = blocks[:, stored.scale_at : stored.scale_at + 2].view(np.uint16)
    if stored.minimum_at is None:
        return [scale]
    minimum = blocks[:, stored.minimum_at : stored.minimum_at + 2].view(np.uint16)
    # The kernels subtract a minimum, as only the formats with groups do.
    return [scale, minimum if stored.group_scales else minimum ^ _HALF_SIGN]


def _group_factors(blocks: Bytes, stored: StoredFormat) -> list[Field]:
    """Return each group's scale, and any minimum, as signed bytes."""
    if isinstance(stored.group_scales, SixBitPairs):
        return _six_bit_pairs(blocks, stored.group_scales)
    numbers = _join_fields(blocks, stored.group_scales, np.uint8)
    if stored.has_minimum:
        return np.hsplit(numbers, 2)
    return [numbers.view(np.int8) * stored.group_scale_step + stored.group_scale_offset]


def _six_bit_pairs(blocks: Bytes, pairs: SixBitPairs) -> list[Field]:
    words = blocks[:, pairs.start : pairs.start + 12].view(np.uint32)
    scales, minimums, rest = np.ascontiguousarray(words.T)[..., None]

    def all_eight(first_four: Field, nibbles: Field) -> Field:
        last_four = (nibbles & _LOW_NIBBLES) | (first_four >> 2 & 0x30303030)
        return _run_by_run([first_four & 0x3F3F3F3F, last_four], 4)

    return [all_eight(scales, rest), all_eight(minimums, rest >> 4)]


def _code_words(blocks: Bytes, stored: StoredFormat, layout: WeightFormat, isa: Isa) -> list[Field]:
    """Return the words of the codes' low bits, and those of any high bits."""
    if isinstance(stored.codes, Grid):
        return [_grid_words(blocks, stored.codes)]
    planes = []
    for field in stored.codes:
        packed = blocks[:, field.start : field.end]
        if field.bits == 8:
            planes.append((packed ^ np.uint8(layout.stored_zero_point(isa))).view(np.uint32))
        elif field.bits == 4:
            planes.append(_nibble_words(packed, field.run))
        else:
            planes.append(_pack_quads(_read_field(blocks, field), field.bits))
    return planes


def _grid_words(blocks: Bytes, grid: Grid) -> Field:
    """Look up four codes at a time, each quad as one word."""
    points = grid_codes().view(np.uint32).ravel()
    sign_bits = np.unpackbits(np.arange(16, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    negations = (15 * sign_bits[:, :4]).view(np.uint32).ravel()
    indices = _join_fields(blocks, grid.indices, np.uint16)
    signs_of_quads = _read_field(blocks, replace(grid.signs, bits=4))
    quads = points[indices] ^ negations[signs_of_quads]
    return np.asarray(quads[:, 0::2] | quads[:, 1::2] << 4)


def _nibble_words(packed: Bytes, run: int) -> Field:
    """Do what `_read_field` and `_pack_quads` would do for four bits, on whole words.

    Each word of the result has two quads, from the same nibbles of two stored words.
    """
    pairs = np.ascontiguousarray(packed).view(np.uint64)
    even = pairs.astype(np.uint32)
    odd = (pairs >> 32).astype(np.uint32)
    low = (even & _LOW_NIBBLES) | (odd & _LOW_NIBBLES) << 4
    high = (even >> 4 & _LOW_NIBBLES) | (odd & _LOW_NIBBLES << 4)
    return _run_by_run([low, high], run // 2).view(np.uint32)


def _pack_quads(numbers: Bytes, bits: int) -> Field:
    """Pack consecutive quads of small numbers into the same four bytes, low bits first."""
    quads = numbers.view(np.uint32).reshape(len(numbers), -1, 8 // bits)
    words = quads[..., 0].copy()
    for index in range(1, 8 // bits):
        words |= quads[..., index] << (bits * index)
    return words


def _join_fields(blocks: Bytes, fields: tuple[BitField, ...], dtype: type[np.integer]) -> Field:
    """Read numbers whose bits lie in several fields."""
    numbers: Field = _read_field(blocks, fields[0]).astype(dtype)
    shift = fields[0].bits
    for field in fields[1:]:
        numbers |= _read_field(blocks, field).astype(dtype) << shift
        shift += field.bits
    return numbers


def _read_field(blocks: Bytes, field: BitField) -> Bytes:
    """Return a field's numbers in order, one in each byte."""
    packed = np.ascontiguousarray(blocks[:, field.start : field.end])
    if field.bits == 8:
        return packed
    if field.bits == 1 and field.run == 1:
        return np.unpackbits(packed, axis=1, bitorder="little")
    mask = 2**field.bits - 1
    return _run_by_run([(packed >> shift) & mask for shift in range(0, 8, field.bits)], field.run)


def _run_by_run(planes: list[Field], run: int) -> Bytes:
    """Take `run` bytes of each plane in turn."""
    # NumPy is slow over short rows, so a run moves as one item.
    items = np.stack([plane.view(f"V{run}").ravel() for plane in planes], axis=1)
    return items.view(np.uint8).reshape(len(planes[0]), -1)
