"""Quantises to Q4_K and Q6_K, which the gguf package can only decode.

Each group of weights gets the best of several ranges, each refitted by weighted least squares.
Arrays are [weight, group], so that numpy adds a group's weights in one order on every CPU.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from backends.weights.formats import KERNEL_FORMATS, BitField

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_BLOCK = 256
# So many blocks stay in the processor's cache through all passes.
_BLOCKS_AT_ONCE = 256
# By how many codes the tried ranges are wider than the group's own.
_STRETCHES = np.linspace(-1, 1, 21, dtype=np.float32)


def quantise_k(values: Floats, target: str) -> Bytes:
    """Return rows of floats as rows of blocks of the format `target`."""
    quantise = {"Q4_K": _q4_k, "Q6_K": _q6_k}[target]
    blocks = values.reshape(-1, _BLOCK)
    starts = range(0, len(blocks), _BLOCKS_AT_ONCE)
    parts = [quantise(blocks[start : start + _BLOCKS_AT_ONCE]) for start in starts]
    return np.concatenate(parts).reshape(*values.shape[:-1], -1)


def _q4_k(blocks: Floats) -> Bytes:
    groups = np.ascontiguousarray(blocks.reshape(-1, 32).T)
    scales, minimums = (each.reshape(len(blocks), -1) for each in _fit_with_minimum(groups, 15))
    block_scale, scale_codes = _in_steps(scales, scales.max(axis=1) / 63, 0, 63)
    block_minimum, minimum_codes = _in_steps(minimums, minimums.max(axis=1) / 63, 0, 63)
    shifted = groups + (block_minimum * minimum_codes).ravel()
    codes = _rounded(shifted * _inverse((block_scale * scale_codes).ravel()), 0, 15)

    result = _blocks_with("Q4_K", codes.T.reshape(-1, _BLOCK))
    result[:, 0:2] = block_scale.view(np.uint8)
    result[:, 2:4] = block_minimum.view(np.uint8)
    # Four scales and four minimums take six bits each. The other eight lie around them.
    first_scales, later_scales = np.hsplit(scale_codes.astype(np.uint8), 2)
    first_minimums, later_minimums = np.hsplit(minimum_codes.astype(np.uint8), 2)
    result[:, 4:8] = first_scales | (later_scales >> 4 << 6)
    result[:, 8:12] = first_minimums | (later_minimums >> 4 << 6)
    result[:, 12:16] = (later_scales & 15) | (later_minimums << 4)
    return result


def _q6_k(blocks: Floats) -> Bytes:
    groups = np.ascontiguousarray(blocks.reshape(-1, 16).T)
    scales = _fit_around_zero(groups, 32).reshape(len(blocks), -1)
    steps = _extremes(scales.T) / np.float32(-128)
    block_scale, scale_codes = _in_steps(scales, steps, -128, 127)
    codes = _rounded(groups * _inverse((block_scale * scale_codes).ravel()), -32, 31)

    result = _blocks_with("Q6_K", codes.T.reshape(-1, _BLOCK) + 32)
    result[:, 192:208] = scale_codes.astype(np.int8).view(np.uint8)
    result[:, 208:210] = block_scale.view(np.uint8)
    return result


def _fit_with_minimum(groups: Floats, top_code: int) -> tuple[Floats, Floats]:
    """Return each group's scale and minimum, for which a weight is `scale * code - minimum`."""
    # Large weights matter more.
    importance = np.sqrt((groups * groups).mean(axis=0)) + np.abs(groups)
    weighted = importance * groups
    total = importance.sum(axis=0)
    sum_of_values = weighted.sum(axis=0)
    lowest = np.minimum(groups.min(axis=0), 0)
    span = groups.max(axis=0) - lowest
    fractions = (groups - lowest) * _inverse(span)

    scales = span / np.float32(top_code)
    offsets = lowest
    best_fit = np.zeros_like(span)
    for stretch in _STRETCHES:
        codes = _rounded(fractions * (top_code + stretch), 0, top_code)
        weighted_codes = importance * codes
        sum_of_codes = weighted_codes.sum(axis=0)
        sum_of_squares = (weighted_codes * codes).sum(axis=0)
        sum_of_products = (weighted * codes).sum(axis=0)
        determinant = total * sum_of_squares - sum_of_codes * sum_of_codes
        offset = sum_of_squares * sum_of_values - sum_of_codes * sum_of_products
        # The format can only subtract.
        offset = np.minimum(offset * _inverse(determinant), 0)
        scale = (sum_of_products - offset * sum_of_codes) * _inverse(sum_of_squares)
        # What the line takes off the squared error.
        fit = scale * sum_of_products + offset * sum_of_values
        is_better = (fit > best_fit) & (determinant > 0) & (scale > 0)
        best_fit = np.where(is_better, fit, best_fit)
        scales = np.where(is_better, scale, scales)
        offsets = np.where(is_better, offset, offsets)
    return scales, -offsets


def _fit_around_zero(groups: Floats, half_range: int) -> Floats:
    """Return each group's scale. Its largest weight gets the negative end, which is longer."""
    extremes = _extremes(groups)
    fractions = groups * -_inverse(extremes)
    importance = fractions * fractions
    weighted = importance * fractions
    scales = best_fit = np.zeros_like(extremes)
    for stretch in _STRETCHES:
        codes = _rounded(fractions * (half_range + stretch), -half_range, half_range - 1)
        sum_of_products = (weighted * codes).sum(axis=0)
        scale = sum_of_products * _inverse((importance * codes * codes).sum(axis=0))
        fit = scale * sum_of_products
        scales = np.where(fit > best_fit, scale, scales)
        best_fit = np.maximum(fit, best_fit)
    return np.asarray(scales * -extremes, np.float32)


def _extremes(columns: Floats) -> Floats:
    """Return the value of each column that is furthest from zero."""
    highest = columns.max(axis=0)
    lowest = columns.min(axis=0)
    return np.asarray(np.where(highest >= -lowest, highest, lowest))


def _in_steps(
    values: Floats, steps: Floats, least: int, most: int
) -> tuple[NDArray[np.float16], Floats]:
    """Return each block's step as it is stored, and its groups' values as multiples of that."""
    stored = steps.astype(np.float16)[:, None]
    return stored, _rounded(values * _inverse(stored.astype(np.float32)), least, most)


def _rounded(values: Floats, least: int, most: int) -> Floats:
    return np.asarray(np.clip(np.rint(values), least, most), np.float32)


def _inverse(values: Floats) -> Floats:
    """Return one over each value, and zero for any that has no inverse in float32."""
    has_inverse = np.abs(values) >= np.finfo(np.float32).tiny
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=has_inverse))


def _blocks_with(target: str, codes: Floats) -> Bytes:
    """Return blocks that have these codes, and zeros in the place of their scales."""
    stored = KERNEL_FORMATS[target]
    assert isinstance(stored.codes, tuple)
    blocks = np.zeros((len(codes), stored.block_bytes), np.uint8)
    remaining = codes.astype(np.uint8)
    for field in stored.codes:
        blocks[:, field.start : field.end] = _packed(remaining & np.uint8(field.mask), field)
        remaining >>= field.bits
    return blocks


def _packed(numbers: Bytes, field: BitField) -> Bytes:
    per_byte = 8 // field.bits
    runs = numbers.reshape(len(numbers), -1, per_byte, field.run)
    shifts = np.arange(0, 8, field.bits, dtype=np.uint8)[:, None]
    return np.asarray(np.bitwise_or.reduce(runs << shifts, axis=2)).reshape(len(numbers), -1)
