"""From a row of logits to a token and its raw logprobs.

Order: penalties, bias and bans; temperature; top-k; top-p; min-p. The draw is a pure function
of the sequence's key and the position.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from backends.cpu.kernels.jit import Kernel, Variant, helper, inlined_helper
from backends.cpu.kernels.memory import float32s, int32s, read, round_up, share
from backends.cpu.kernels.rowset import row_count
from backends.cpu.kernels.scans import count_above, exponentiate, mass_from, row_peak
from backends.cpu.kernels.selection import select_top
from backends.cpu.kernels.vector import ROW_LANES

MAX_TOP_LOGPROBS = 20
# A result is 32-bit fields: token, rank, logprob, the top ids, the top logprobs.
TOKEN, RANK, LOGPROB, TOP_IDS = 0, 1, 2, 3
TOP_LOGPROBS = TOP_IDS + MAX_TOP_LOGPROBS
RESULT_FIELDS = TOP_LOGPROBS + MAX_TOP_LOGPROBS
NO_TOKEN = -1
SCRATCH_ROWS = 3
_DRAW_CHUNK = 256
_LOG_OF_TWO = 0.6931471805599453
_ONE_AS_BITS = 0x3F800000
_LARGEST_LOGIT = 1e30


class Settings(NamedTuple):
    """What stays the same for a whole sequence."""

    key: int
    inverse_temperature: float  # 0 picks the best token.
    top_k: int
    top_p: float
    min_p: float
    penalises: int
    penalty_window: int  # 0 for none.
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    prompt_length: int
    bias_ids: int
    bias_values: int
    bias_count: int
    stop_ids: int
    stop_count: int
    stops_banned_below: int
    probe_ids: int
    probe_count: int


class Draw(NamedTuple):
    """One row's job: the token at index `length` of `history`."""

    settings: int
    history: int
    length: int
    known_token: int  # NO_TOKEN to sample it.
    top_logprobs: int  # Negative for no logprobs at all.
    allowed_bits: int
    probe_output: int


DRAW_BYTES = 8 * len(Draw._fields)


@helper
def _uniform(key: int, position: int) -> float:
    """SplitMix64's output number `position` for this key, in [0, 1)."""
    state = np.uint64(key) + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((state ^ (state >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@helper
def _log(value: float) -> float:
    """The C library's may differ between machines. This is the series of 2 artanh."""
    fraction, exponent = math.frexp(value)
    if fraction < 0.75:
        fraction, exponent = 2 * fraction, exponent - 1
    ratio, series = (fraction - 1) / (fraction + 1), 0.0
    for power in range(25, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return series * ratio + exponent * _LOG_OF_TWO


@helper
def _penalise(s: Settings, draw: Draw, row: int, counts_at: int) -> None:
    logits, history, counts = float32s(row), int32s(draw.history), int32s(counts_at)
    # Without a window, the prompt's tokens are repetitions but have a count of 0.
    first = 0
    first_counted = s.prompt_length
    if s.penalty_window:
        first = max(0, draw.length - s.penalty_window)
        first_counted = first
    for index in range(first, draw.length):
        counts[history[index]] = 0
    for index in range(first_counted, draw.length):
        counts[history[index]] += 1
    for index in range(first, draw.length):
        token = history[index]
        count, raw = counts[token], logits[token]
        if count >= 0:
            counts[token] = -1
            scaled = raw / s.repetition_penalty if raw > 0 else raw * s.repetition_penalty
            logit = scaled - count * s.frequency_penalty - min(count, 1) * s.presence_penalty
            logits[token] = max(-_LARGEST_LOGIT, min(logit, _LARGEST_LOGIT))


@helper
def _adjusted(s: Settings, draw: Draw, row: int, count: int, copy: int, spare: int) -> int:
    """The row to sample from: the raw one, or a changed copy of it."""
    bans = draw.length < s.stops_banned_below
    if not (s.penalises or s.bias_count or bans or draw.allowed_bits):
        return row
    logits = float32s(copy)
    for token in range(count):
        logits[token] = float32s(row)[token]
    if s.penalises:
        _penalise(s, draw, copy, spare)
    for index in range(s.bias_count):
        logits[int32s(s.bias_ids)[index]] += float32s(s.bias_values)[index]
    for index in range(s.stop_count if bans else 0):
        logits[int32s(s.stop_ids)[index]] = -math.inf
    for word in range((count + 31) // 32 if draw.allowed_bits else 0):
        bits = int32s(draw.allowed_bits)[word]
        for bit in range(32):
            logits[32 * word + bit] = logits[32 * word + bit] if bits >> bit & 1 else -math.inf
    return copy


@inlined_helper
def _nucleus_floor(tag: str, weights: int, count: int, mass: float) -> float:
    """The largest floor that keeps `mass`, by bisection on its bits: no sort is needed."""
    low, high = 0, _ONE_AS_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if mass_from(tag, weights, count, np.int32(middle).view(np.float32)) >= mass:
            low = middle
        else:
            high = middle - 1
    return float(np.int32(low).view(np.float32))


@inlined_helper
def _draw_index(tag: str, weights: int, count: int, floor: float, uniform: float) -> int:
    total = 0.0
    for start in range(0, count, _DRAW_CHUNK):
        total += mass_from(tag, weights + 4 * start, min(_DRAW_CHUNK, count - start), floor)
    target, chunk, rest = uniform * total, 0, 0.0
    for start in range(0, count, _DRAW_CHUNK):
        mass = mass_from(tag, weights + 4 * start, min(_DRAW_CHUNK, count - start), floor)
        if mass > 0 and target >= 0:
            chunk, rest = start, target
        target -= mass
    chosen = chunk
    for index in range(chunk, min(chunk + _DRAW_CHUNK, count)):
        weight = float32s(weights)[index]
        if weight >= np.float32(floor) and weight > 0 and rest >= 0:
            chosen, rest = index, rest - weight
    return chosen


@inlined_helper
def _sample(tag: str, s: Settings, draw: Draw, row: int, count: int, ids: int, weights: int) -> int:
    k = s.top_k if s.inverse_temperature else 1
    source, candidates = row, count
    if k:
        select_top(tag, row, count, k, ids)
        source, candidates = weights, round_up(k, ROW_LANES)
        for index in range(candidates):
            float32s(weights)[index] = float32s(row)[int32s(ids)[index]] if index < k else -math.inf
    peak = row_peak(tag, source, candidates)
    total = exponentiate(tag, source, weights, candidates, peak, s.inverse_temperature or 1.0)
    floor = s.min_p
    if s.top_p < 1:
        floor = max(floor, _nucleus_floor(tag, weights, candidates, s.top_p * total))
    chosen = _draw_index(tag, weights, candidates, floor, _uniform(s.key, draw.length))
    token = int(int32s(ids)[chosen]) if k else chosen
    return token if math.isfinite(peak) else NO_TOKEN


@inlined_helper
def _score(
    tag: str, s: Settings, draw: Draw, row: int, count: int, peak: float, result: int, spare: int
) -> None:
    logits, integers, floats = float32s(row), int32s(result), float32s(result)
    normaliser = peak + _log(np.float64(exponentiate(tag, row, spare, count, peak, 1.0)))
    floats[LOGPROB] = logits[integers[TOKEN]] - normaliser
    integers[RANK] = 1 + count_above(tag, row, count, logits[integers[TOKEN]])
    if draw.top_logprobs:
        select_top(tag, row, count, draw.top_logprobs, result + 4 * TOP_IDS)
    for index in range(draw.top_logprobs):
        floats[TOP_LOGPROBS + index] = logits[integers[TOP_IDS + index]] - normaliser
    for index in range(s.probe_count):
        float32s(draw.probe_output)[index] = logits[int32s(s.probe_ids)[index]] - normaliser


class SampleArguments(NamedTuple):
    rowset: int
    draws: int
    logits: int
    stride: int
    vocabulary: int
    results: int


def sample(variant: Variant) -> Kernel:
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(SampleArguments, arguments)
        start, stop = share(row_count(a.rowset), task, tasks)
        count = round_up(a.vocabulary, ROW_LANES)
        ids, weights = scratch + a.stride, scratch + 2 * a.stride
        for index in range(start, stop):
            draw = read(Draw, a.draws + index * DRAW_BYTES)
            settings = read(Settings, draw.settings)
            row, result = a.logits + index * a.stride, a.results + 4 * index * RESULT_FIELDS
            for padding in range(a.vocabulary, count):
                float32s(row)[padding] = -math.inf
            peak = row_peak(tag, row, count)
            token = draw.known_token if math.isfinite(peak) else NO_TOKEN
            if token == NO_TOKEN and math.isfinite(peak):
                adjusted = _adjusted(settings, draw, row, count, scratch, ids)
                token = _sample(tag, settings, draw, adjusted, count, ids, weights)
            int32s(result)[TOKEN] = token
            if draw.top_logprobs >= 0 and token != NO_TOKEN:
                _score(tag, settings, draw, row, count, peak, result, weights)

    return kernel
