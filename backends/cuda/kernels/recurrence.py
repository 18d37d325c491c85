# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Ops with a state for each sequence. A token's arithmetic is the same in prompts and decodes.

A run describes a slice: its first row, the slot with its state, and its stops. Each stop is a row,
and the slot that gets the state as it is before that row. Only the last may overwrite the first.
"""

import triton
import triton.language as tl

_FIRST_ROW, _SOURCE, _STOP_COUNT, _STOPS = (tl.constexpr(at) for at in range(4))


@triton.jit
def _earlier(inputs, state, row, first, mask, stride, width, taps: tl.constexpr):
    """Load a row's input, which is in the state if the row came before the slice."""
    kept = state + (row - first + taps - 1) * width
    own = inputs + tl.cast(row, tl.int64) * stride
    return tl.load(tl.where(row < first, kept, own), mask, other=0.0)


@triton.jit
def convolve(
    inputs,
    weights,
    bias,
    states,
    run_of_row,
    tables,
    output,
    then_silu: tl.constexpr,
    taps: tl.constexpr,
    stride: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
):
    """Convolve one row. The program of a slice's first row does all that touches the state."""
    own = tl.program_id(0)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    place = tl.load(run_of_row + own)
    mask = columns < width
    if place >= 0:
        run = tables + place
        size = (taps - 1) * width
        first = tl.load(run + _FIRST_ROW)
        stops = tl.load(run + _STOP_COUNT)
        state = states + tl.load(run + _SOURCE).to(tl.int64) * size + columns
        first_stateless = tl.minimum(
            first + max(taps - 1, 1), tl.load(run + _STOPS + 2 * stops - 2)
        )
        # The first program takes all rows that read the state, and their own programs take none.
        own_end = tl.where(own >= first_stateless, own + 1, own)
        end = tl.where(own == first, first_stateless, own_end)
        for row in range(own, end):
            total = tl.zeros((tile,), tl.float32)
            for tap in tl.static_range(taps):
                seen = row + tap - (taps - 1)
                value = _earlier(inputs + columns, state, seen, first, mask, stride, width, taps)
                total = tl.fma(value, tl.load(weights + tap * width + columns, mask, 0.0), total)
            if bias is not None:
                total += tl.load(bias + columns, mask, 0.0)
            if then_silu:
                total *= tl.sigmoid(total)
            tl.store(output + tl.cast(row, tl.int64) * width + columns, total, mask)
        for stop in range(tl.where(own == first, stops, 0)):
            after = tl.load(run + _STOPS + 2 * stop) - (taps - 1)
            target = states + tl.load(run + _STOPS + 2 * stop + 1).to(tl.int64) * size + columns
            for tap in tl.static_range(taps - 1):
                last = _earlier(
                    inputs + columns, state, after + tap, first, mask, stride, width, taps
                )
                tl.debug_barrier()
                tl.store(target + tap * width, last, mask)


@triton.jit
def _softplus(x):
    """Compute log(1 + exp(x)), by a series where adding 1 would lose a small result's digits."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))


@triton.jit
def update_matrices(
    queries,
    keys,
    values,
    decays,
    strengths,
    skips,
    rates,
    biases,
    states,
    runs,
    tables,
    output,
    query_stride: tl.constexpr,
    key_stride: tl.constexpr,
    value_stride: tl.constexpr,
    decay_stride: tl.constexpr,
    strength_stride: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    tiled: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_tile: tl.constexpr,
    strip: tl.constexpr,
):
    """Take `strip` values' part of one head's state, as [value, key], through a slice.

    It applies the delta rule if there are `strengths`, and the selective scan if there are `skips`.
    """
    place = tl.load(runs + tl.program_id(0))
    head = tl.program_id(1)
    if place >= 0:
        run = tables + place
        size = heads * value_dim * key_dim
        key_index = tl.arange(0, key_tile)[None, :]
        value_index = tl.arange(0, strip)[:, None]
        value_index += tl.program_id(2) * strip
        has_key = key_index < key_dim
        has_value = value_index < value_dim
        key_head = head % key_heads if tiled else head // (heads // key_heads)
        key_at = key_head * key_dim + key_index
        value_at = head * value_dim + value_index
        cells = states + value_at * key_dim + key_index
        mask = has_key & has_value
        state = tl.load(cells + tl.load(run + _SOURCE).to(tl.int64) * size, mask, other=0.0)
        rate = tl.load(rates + head)
        bias = tl.load(biases + head)
        begin = tl.load(run + _FIRST_ROW)
        for stop in range(tl.load(run + _STOP_COUNT)):
            end = tl.load(run + _STOPS + 2 * stop)
            for index in tl.range(begin, end, num_stages=4):
                row = tl.cast(index, tl.int64)
                query = tl.load(queries + row * query_stride + key_at, has_key, other=0.0)
                key = tl.load(keys + row * key_stride + key_at, has_key, other=0.0)
                value = tl.load(values + row * value_stride + value_at, has_value, other=0.0)
                step = _softplus(tl.load(decays + row * decay_stride + head) + bias)
                state *= tl.exp(rate * step)
                if strengths is None:
                    change = step * value
                else:
                    strength = tl.sigmoid(tl.load(strengths + row * strength_stride + head))
                    change = strength * (value - tl.sum(state * key, 1)[:, None])
                state = tl.fma(change, key, state)
                result = tl.sum(state * query, 1)[:, None]
                if skips is not None:
                    result += value * tl.load(skips + head)
                tl.store(output + row * (heads * value_dim) + value_at, result, has_value)
            tl.store(cells + tl.load(run + _STOPS + 2 * stop + 1).to(tl.int64) * size, state, mask)
            begin = end
