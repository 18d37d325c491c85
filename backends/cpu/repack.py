"""Rearranges stored rows into the panels that `kernels.formats` describes."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.cpu.kernels.formats import BLOCK, WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.pairs import SMALLEST
from backends.weights.tensors import KERNEL_FORMATS, Bytes

# An array of [stored block, entries]. The entries of one field have one size.
Field: TypeAlias = NDArray[Any]
# These formats add their minimum, where the others take it off.
_SIGN = np.uint16(0x8000)
_LOW_NIBBLES = 0x0F0F0F0F


def repack(rows: Bytes, layout: WeightFormat, isa: Isa, panels: Bytes) -> None:
    """Fill `panels`, an array of [panel, span, bytes]. Missing rows and inputs become zeros."""
    count, spans, _ = panels.shape
    width = isa.panel_width
    values, size = KERNEL_FORMATS[layout.name]
    span_bytes = BLOCK * layout.blocks_per_header // values * size
    missing = (0, count * width - len(rows)), (0, spans * span_bytes - rows.shape[1])
    padded = np.pad(rows, missing) if missing[0][1] or missing[1][1] else rows
    header, fields = _split(padded.reshape(-1, span_bytes), layout, isa)
    header_bytes = layout.header_bytes * width
    _interleave(header, panels[:, :, None, :header_bytes], width)
    blocks = panels[:, :, header_bytes:].reshape(count, spans, layout.blocks_per_header, -1)
    _interleave(fields, blocks, width)


def _interleave(fields: list[Field], target: Bytes, width: int) -> None:
    panels, spans, blocks, _ = target.shape
    offset = 0
    for field in fields:
        by_column = field.reshape(panels, width, spans, blocks, -1).transpose(0, 2, 3, 4, 1)
        size = by_column.shape[3] * width * field.itemsize
        part = target[..., offset : offset + size].view(field.dtype)
        part.reshape(by_column.shape)[...] = by_column
        offset += size


def _split(stored: Bytes, layout: WeightFormat, isa: Isa) -> tuple[list[Field], list[Field]]:
    """The fields of the header and of the blocks, from GGML's block layouts."""

    def half(at: int) -> Field:
        return stored[:, at : at + 2].view(np.uint16)

    match layout.name:
        case "BF16" if layout.rounds_floats:
            halves = stored.view(np.uint16)
            is_kept = halves & 0x7FFF >= np.float32(SMALLEST).view(np.uint32) >> 16
            return [], [(halves * is_kept).view(np.uint32)]
        case "F32" | "BF16":
            return [], [stored.view(np.uint32)]
        case "F16":
            return [], [stored.view(np.uint16)]
        case "Q8_0":
            quants = stored[:, 2:] ^ np.uint8(layout.stored_zero_point(isa))
            return [], [half(0), quants.view(np.uint32)]
        case "Q4_0" | "IQ4_NL":
            return [], [half(0), _nibble_words(stored[:, 2:], 16)]
        case "Q5_0":
            high = np.unpackbits(stored[:, 2:6], axis=1, bitorder="little")
            return [], [half(0), _nibble_words(stored[:, 6:], 16), _packed_words(high, 1)]
        case "Q4_K":
            return [half(0), half(2)], [*_k_scales(stored), _nibble_words(stored[:, 16:], 32)]
        case "Q5_K":
            high = _bit_planes(stored[:, 16:48], 32, 1)
            words = _nibble_words(stored[:, 48:], 32), _packed_words(high, 1)
            return [half(0), half(2)], [*_k_scales(stored), *words]
        case "Q6_K":
            high = _bit_planes(stored[:, 128:192], 32, 2)
            words = _nibble_words(stored[:, :128], 64), _packed_words(high, 2)
            return [half(208)], [stored[:, 192:208], *words]
        case "Q4_1":
            return [], [half(0), half(2) ^ _SIGN, _nibble_words(stored[:, 4:], 16)]
        case "Q5_1":
            high = np.unpackbits(stored[:, 4:8], axis=1, bitorder="little")
            words = _nibble_words(stored[:, 8:], 16), _packed_words(high, 1)
            return [], [half(0), half(2) ^ _SIGN, *words]
        case "MXFP4":
            return [], [stored[:, :1], _nibble_words(stored[:, 1:], 16)]
        case "IQ4_XS":
            scales = _neighbours(stored[:, 4:8], 4) | _neighbours(stored[:, 2:4], 2) << 4
            return [half(0)], [scales - 32, _nibble_words(stored[:, 8:], 16)]
        case "IQ3_S":
            return [half(0)], [2 * _neighbours(stored[:, 106:], 4) + 1, _grid_words(stored)]
        case "Q2_K":
            both, low = stored[:, :16], _packed_words(_bit_planes(stored[:, 16:80], 32, 2), 2)
            return [half(80), half(82)], [both & 15, both >> 4, low]
        case "Q3_K":
            scales = (
                _bit_planes(stored[:, 96:104], 8, 4) | _bit_planes(stored[:, 104:108], 4, 2) << 4
            )
            low, high = _bit_planes(stored[:, 32:96], 32, 2), _bit_planes(stored[:, :32], 32, 1)
            return [half(108)], [scales - 32, _packed_words(low, 2), _packed_words(high, 1)]
    raise ValueError(f"no layout for {layout.name}")


def _bit_planes(packed: Bytes, run: int, bits: int) -> Bytes:
    """GGML fills the low bits of `run` bytes with consecutive values, then their next bits."""
    flat = np.ascontiguousarray(packed)
    return _run_by_run([(flat >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], run)


def _run_by_run(planes: list[Field], run: int) -> Bytes:
    """`run` bytes of each in turn. NumPy is slow over short rows, so a run moves as one item."""
    items = np.stack([plane.view(f"V{run}").ravel() for plane in planes], axis=1)
    return items.view(np.uint8).reshape(len(planes[0]), -1)


def _neighbours(packed: Bytes, bits: int) -> Bytes:
    return _bit_planes(packed, 1, bits)


@functools.cache
def _grid_quads() -> tuple[Field, Field]:
    """IQ3_S's quads as places in our table, and what flips each combination of their signs."""
    from gguf.quants import IQ3_S

    IQ3_S.init_grid()
    places = ((np.asarray(IQ3_S.grid).reshape(-1, 4) + 15) // 2).astype(np.uint8)
    flips = 15 * _neighbours(np.arange(16, dtype=np.uint8)[:, None], 1)[:, :4]
    return places.view(np.uint32).ravel(), flips.view(np.uint32).ravel()


def _grid_words(stored: Bytes) -> Field:
    places, flips = _grid_quads()
    indices = stored[:, 2:66] | _neighbours(stored[:, 66:74], 1).astype(np.uint16) << 8
    quads = places[indices] ^ flips[_neighbours(stored[:, 74:106], 4)]
    return np.asarray(quads[:, 0::2] | quads[:, 1::2] << 4)


def _nibble_words(packed: Bytes, run: int) -> Field:
    """Each word of the result has two quads, from the same nibbles of two stored words."""
    pairs = np.ascontiguousarray(packed).view(np.uint64)
    even, odd = pairs.astype(np.uint32), (pairs >> 32).astype(np.uint32)
    low = even & _LOW_NIBBLES | (odd & _LOW_NIBBLES) << 4
    high = even >> 4 & _LOW_NIBBLES | odd & _LOW_NIBBLES << 4
    return _run_by_run([low, high], run // 2).view(np.uint32)


def _packed_words(values: Bytes, bits: int) -> Field:
    quads = values.view(np.uint32).reshape(len(values), -1, 8 // bits)
    words = quads[..., 0].copy()
    for index in range(1, 8 // bits):
        words |= quads[..., index] << (bits * index)
    return words


def _k_scales(stored: Bytes) -> tuple[Field, Field]:
    """Eight scales and eight minimums of six bits each, out of twelve bytes."""
    scales, minimums, rest = np.ascontiguousarray(stored[:, 4:16].view(np.uint32).T)[..., None]

    def eight(first: Field, nibbles: Field) -> Field:
        second = nibbles & _LOW_NIBBLES | first >> 2 & 0x30303030
        return _run_by_run([first & 0x3F3F3F3F, second], 4)

    return eight(scales, rest), eight(minimums, rest >> 4)
