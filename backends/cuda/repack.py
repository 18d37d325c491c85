"""Rearranges GGML's quantised blocks into the planes that `layouts` describes, on the device."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.cuda.layouts import LAYOUTS, STEP, STEPS_OF_A_BLOCK
from backends.weights.tensors import KERNEL_FORMATS


def repack(rows: Tensor, name: str, target: Tensor, height: int, first: int) -> None:
    """Writes stored `rows` into the words of a matrix of `height` rows, from row `first` on."""
    layout, count = LAYOUTS[name], len(rows)
    codes, scales, block_scales = _split(rows.reshape(-1, KERNEL_FORMATS[name][1]), name)
    codes = _by_step(codes.reshape(count, -1), STEP)
    steps = len(codes)
    codes = codes.reshape(steps, count, 8, 4, 2).transpose(2, 3).reshape(steps, count, STEP)
    planes = [_packed(codes, layout.low_bits)]
    if layout.high_bits:
        planes.append(_packed(codes >> layout.low_bits, layout.high_bits))
    planes += torch.split(_by_step(scales.reshape(count, -1), 4 * layout.scale_words), 4, 2)
    in_steps, own = 4 * steps * height * layout.step_words, slice(first, first + count)
    memory = target.view(torch.uint8)
    places = torch.split(
        memory[:in_steps].view(steps, -1), [height * each.shape[2] for each in planes], 1
    )
    for place, plane in zip(places, planes, strict=True):
        place.view(steps, height, -1)[:, own] = plane
    if block_scales is not None:
        place = memory[in_steps:].view(steps // STEPS_OF_A_BLOCK, height, 4)
        size = block_scales.shape[1]
        place[:, own, :size] = _by_step(block_scales.reshape(count, -1), size)


def _by_step(rows: Tensor, size: int) -> Tensor:
    return pad(rows, (0, -rows.shape[1] % size)).reshape(len(rows), -1, size).transpose(0, 1)


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)


def _packed(codes: Tensor, bits: int) -> Tensor:
    fields: Tensor = (codes & (2**bits - 1)).reshape(*codes.shape[:2], -1, 8 // bits) << _shifts(
        bits, codes
    )
    return fields.sum(3, dtype=torch.uint8)


def _split(stored: Tensor, name: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """For each block: a code for each weight, and the bytes of its groups' scales and its own."""

    def fields(start: int, end: int, bits: int, run: int) -> Tensor:
        """GGML fills the low bits of `run` bytes with consecutive values, then their next bits."""
        runs = stored[:, start:end].reshape(len(stored), -1, 1, run)
        return torch.flatten(runs >> _shifts(bits, stored)[:, None] & (2**bits - 1), 1)

    match name:
        case "Q8_0":
            return stored[:, 2:] ^ 128, stored[:, :2], None
        case "Q4_0" | "IQ4_NL":
            return fields(2, 18, 4, 16), stored[:, :2], None
        case "Q5_0":
            return fields(6, 22, 4, 16) | fields(2, 6, 1, 1) << 4, stored[:, :2], None
        case "Q4_1":
            return fields(4, 20, 4, 16), stored[:, :4], None
        case "Q5_1":
            return fields(8, 24, 4, 16) | fields(4, 8, 1, 1) << 4, stored[:, :4], None
        case "MXFP4":
            # Codes are decoded to twice their value.
            halved = torch.exp2(stored[:, :1].double() - 128).bfloat16()
            return fields(1, 17, 4, 16), halved.view(torch.uint8), None
        case "Q4_K":
            return fields(16, 144, 4, 32), _six_bit_pairs(stored), stored[:, :4]
        case "Q5_K":
            codes = fields(48, 176, 4, 32) | fields(16, 48, 1, 32) << 4
            return codes, _six_bit_pairs(stored), stored[:, :4]
        case "Q6_K":
            codes = fields(0, 128, 4, 64) | fields(128, 192, 2, 32) << 4
            return codes, stored[:, 192:208], stored[:, 208:]
        case "Q3_K":
            scales = (fields(96, 104, 4, 8) | fields(104, 108, 2, 4) << 4) - 32
            return fields(32, 96, 2, 32) | fields(0, 32, 1, 32) << 2, scales, stored[:, 108:]
        case "Q2_K":
            return fields(16, 80, 2, 32), fields(0, 16, 4, 1), stored[:, 80:]
        case "IQ4_XS":
            scales = (fields(4, 8, 4, 1) | fields(2, 4, 2, 1) << 4) - 32
            return fields(8, 136, 4, 16), scales.repeat_interleave(2, 1), stored[:, :2]
        case "IQ3_S":
            quads = stored[:, 2:66].int() | fields(66, 74, 1, 1).int() << 8
            codes = _grid().to(stored.device)[quads].flatten(1) ^ 15 * fields(74, 106, 1, 1)
            return codes, (4 * fields(106, 110, 4, 1) + 2).repeat_interleave(2, 1), stored[:, :2]
    raise ValueError(f"no layout for {name}")


def _six_bit_pairs(stored: Tensor) -> Tensor:
    """Eight scales and their minimums, out of twelve bytes."""
    first, rest = stored[:, 4:12].reshape(-1, 2, 4), stored[:, 12:16]
    second = torch.stack([rest & 15, rest >> 4], 1) | first >> 6 << 4
    return torch.cat([first & 63, second], 2).transpose(1, 2).flatten(1)


@functools.cache
def _grid() -> Tensor:
    """IQ3_S's quads of odd numbers, as codes."""
    from gguf.quants import IQ3_S

    IQ3_S.init_grid()
    return ((torch.tensor(IQ3_S.grid).reshape(-1, 4) + 15) // 2).to(torch.uint8)
