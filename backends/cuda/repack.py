"""Rearranges GGML's quantised blocks into the planes that `layouts` describes, on the device."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.cuda.layouts import K_TILES_IN_A_BLOCK, LAYOUTS, TILE_K, Layout
from backends.weights.formats import (
    KERNEL_FORMATS,
    BitField,
    SixBitPairs,
    StoredFormat,
)


def repack(rows: Tensor, name: str, target: Tensor, height: int, first: int) -> None:
    """Write plain `rows` into the words of a matrix of `height` rows, from row `first` on."""
    stored = KERNEL_FORMATS[name]
    layout = LAYOUTS[name]
    count = len(rows)
    blocks = rows.reshape(-1, stored.plain_bytes)
    block_factors = _block_factors(blocks, stored)
    scales = _group_factors(blocks, stored, layout) if layout.has_blocks else block_factors

    planes = _code_planes(_codes(blocks, stored).reshape(count, -1), layout)
    planes += torch.split(_by_step(scales.reshape(count, -1), 4 * layout.scale_words), 4, 2)
    k_tiles = len(planes[0])
    own_rows = slice(first, first + count)
    memory = target.view(torch.uint8)
    plane_bytes = 4 * k_tiles * height * layout.k_tile_words
    sizes = [height * plane.shape[2] for plane in planes]
    places = torch.split(memory[:plane_bytes].view(k_tiles, -1), sizes, 1)
    for place, plane in zip(places, planes, strict=True):
        place.view(k_tiles, height, -1)[:, own_rows] = plane

    if layout.has_blocks:
        place = memory[plane_bytes:].view(k_tiles // K_TILES_IN_A_BLOCK, height, 4)
        size = block_factors.shape[1]
        place[:, own_rows, :size] = _by_step(block_factors.reshape(count, -1), size)


def _code_planes(codes: Tensor, layout: Layout) -> list[Tensor]:
    """Turn [row, input] into a plane of low bits, and one of any high bits."""
    by_step = _by_step(codes, TILE_K)
    k_tiles, count, _ = by_step.shape
    # The pairs that one thread multiplies become neighbours.
    by_thread = (
        by_step.reshape(k_tiles, count, 8, 4, 2).transpose(2, 3).reshape(k_tiles, count, TILE_K)
    )
    planes = [_pack(by_thread, layout.low_bits)]
    if layout.high_bits:
        planes.append(_pack(by_thread >> layout.low_bits, layout.high_bits))
    return planes


def _by_step(rows: Tensor, size: int) -> Tensor:
    """Cut each row into parts of `size`, as [part, row, size]. Zeros fill the last part."""
    padded = pad(rows, (0, -rows.shape[1] % size))
    return padded.reshape(len(rows), -1, size).transpose(0, 1)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Pack the low `bits` of consecutive codes into bytes."""
    in_bytes = (codes & (2**bits - 1)).reshape(*codes.shape[:2], -1, 8 // bits)
    shifted: Tensor = in_bytes << _shifts(bits, codes)
    return shifted.sum(3, dtype=torch.uint8)


def _codes(blocks: Tensor, stored: StoredFormat) -> Tensor:
    """Return an unsigned code for each weight."""
    codes = _join_fields(blocks, stored.codes)
    return codes ^ stored.zero_point if stored.code_bits == (8,) else codes


def _block_factors(blocks: Tensor, stored: StoredFormat) -> Tensor:
    """Return the bytes of each block's scale and any minimum."""
    if stored.scale_type == "e8m0":
        exponents = blocks[:, stored.scale_at : stored.scale_at + 1]
        # Halved, since codes are decoded to twice their value.
        return torch.exp2(exponents.double() - 128).bfloat16().view(torch.uint8)
    size = 4 if stored.scale_type == "float32" else 2
    scale = blocks[:, stored.scale_at : stored.scale_at + size]
    if stored.minimum_at is None:
        return scale
    return torch.cat([scale, blocks[:, stored.minimum_at : stored.minimum_at + 2]], 1)


def _group_factors(blocks: Tensor, stored: StoredFormat, layout: Layout) -> Tensor:
    """Return each group's scale as a signed byte, followed by any minimum."""
    if isinstance(stored.group_scales, SixBitPairs):
        return _six_bit_pairs(blocks, stored.group_scales)
    numbers = _join_fields(blocks, stored.group_scales)
    if stored.has_minimum:
        return torch.stack(numbers.chunk(2, 1), 2).flatten(1)
    scales = numbers.view(torch.int8) * stored.group_scale_step + stored.group_scale_offset
    return scales.view(torch.uint8).repeat_interleave(stored.group_values // layout.group, 1)


def _six_bit_pairs(blocks: Tensor, pairs: SixBitPairs) -> Tensor:
    first_four = blocks[:, pairs.start : pairs.start + 8].reshape(-1, 2, 4)
    rest = blocks[:, pairs.start + 8 : pairs.start + 12]
    last_four = torch.stack([rest & 15, rest >> 4], 1) | (first_four >> 6 << 4)
    return torch.cat([first_four & 63, last_four], 2).transpose(1, 2).flatten(1)


def _join_fields(blocks: Tensor, fields: tuple[BitField, ...]) -> Tensor:
    """Read numbers whose bits lie in several fields."""
    numbers = _read_field(blocks, fields[0])
    shift = fields[0].bits
    for field in fields[1:]:
        numbers |= _read_field(blocks, field) << shift
        shift += field.bits
    return numbers


def _read_field(blocks: Tensor, field: BitField) -> Tensor:
    """Return a field's numbers in order, one in each byte."""
    runs = blocks[:, field.start : field.end].reshape(len(blocks), -1, 1, field.run)
    shifted = runs >> _shifts(field.bits, blocks)[:, None]
    return torch.flatten(shifted & (2**field.bits - 1), 1)


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)
