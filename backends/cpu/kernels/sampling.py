"""From a row of logits to a token and its logprobs.

Order: penalties, bias and bans; temperature; top-k; top-p; min-p. With `filters_early` it is
llama.cpp's: top-n-sigma; top-k; typical-p; top-p; min-p; XTC; temperature. The draw is a pure
function of the sequence's key and the position.

Logprobs are raw, or else processed: those of the distribution that the token was drawn from. As in
vLLM, a greedy token's processed ones have a temperature of 1 and no top-k, top-p or min-p, unless
`filters_early` has applied those.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from backends.cpu.kernels.filters import (
    deviation,
    drop_below,
    exclude_top_choices,
    keep_typical,
    nucleus_floor,
    weigh,
)
from backends.cpu.kernels.jit import Kernel, Variant, helper, inlined_helper
from backends.cpu.kernels.memory import float32s, int32s, read, round_up, share
from backends.cpu.kernels.rowset import row_count
from backends.cpu.kernels.scans import count_above, exponentiate, mass_from, row_peak
from backends.cpu.kernels.selection import select_top
from backends.cpu.kernels.vector import ROW_LANES

MAX_TOP_LOGPROBS = 128
# A result is 32-bit fields: token, rank, logprob, the top ids, the top logprobs.
TOKEN = 0
RANK = 1
LOGPROB = 2
TOP_IDS = 3
TOP_LOGPROBS = TOP_IDS + MAX_TOP_LOGPROBS
RESULT_FIELDS = TOP_LOGPROBS + MAX_TOP_LOGPROBS
NO_TOKEN = -1
SCRATCH_ROWS = 4
_DRAW_CHUNK = 256
_LOG_OF_TWO = 0.6931471805599453
_LARGEST_LOGIT = 1e30


class Settings(NamedTuple):
    """What stays the same for a whole sequence."""

    key: int
    inverse_temperature: float  # 0 picks the best token.
    top_k: int
    top_p: float
    min_p: float
    filters_early: int
    top_n_sigma: float
    typical_p: float
    xtc_probability: float
    xtc_threshold: float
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
    first_timestamp: int  # 0 for none. Otherwise every draw has `allowed_bits`.
    processes_logprobs: int


class Draw(NamedTuple):
    """One row's job: the token at index `length` of `history`."""

    settings: int
    history: int
    length: int
    known_token: int  # NO_TOKEN to sample it.
    top_logprobs: int  # Negative for no logprobs at all.
    allowed_bits: int
    probe_output: int
    dry_ids: int
    dry_values: int
    dry_count: int


class Scratch(NamedTuple):
    """A thread's rows of scratch memory."""

    adjusted: int
    ids: int
    weights: int
    top_k_logits: int


DRAW_BYTES = 8 * len(Draw._fields)


@helper
def _uniform(key: int, position: int) -> float:
    """Return SplitMix64's output number `position` for this key, in [0, 1)."""
    state = np.uint64(key) + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((state ^ (state >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@helper
def _log(value: float) -> float:
    """Compute a logarithm by the series of 2 artanh. The C library's differs between machines."""
    fraction, exponent = math.frexp(value)
    if fraction < 0.75:
        fraction = 2 * fraction
        exponent = exponent - 1
    ratio = (fraction - 1) / (fraction + 1)
    series = 0.0
    for power in range(25, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return series * ratio + exponent * _LOG_OF_TWO


@helper
def _penalise(settings: Settings, draw: Draw, row: int, counts_at: int) -> None:
    """Apply the penalties to a row in place. `counts_at` is scratch memory for a count each."""
    logits = float32s(row)
    history = int32s(draw.history)
    counts = int32s(counts_at)
    # Without a window, the prompt's tokens are repetitions but have a count of 0.
    first = 0
    first_counted = settings.prompt_length
    if settings.penalty_window:
        first = max(0, draw.length - settings.penalty_window)
        first_counted = first
    for index in range(first, draw.length):
        counts[history[index]] = 0
    for index in range(first_counted, draw.length):
        counts[history[index]] += 1
    for index in range(first, draw.length):
        token = history[index]
        count = counts[token]
        raw = logits[token]
        if count >= 0:
            # Each token is penalised once.
            counts[token] = -1
            scaled = (
                raw / settings.repetition_penalty if raw > 0 else raw * settings.repetition_penalty
            )
            logit = (
                scaled
                - count * settings.frequency_penalty
                - min(count, 1) * settings.presence_penalty
            )
            logits[token] = max(-_LARGEST_LOGIT, min(logit, _LARGEST_LOGIT))


@helper
def _adjusted(settings: Settings, draw: Draw, row: int, count: int, copy: int, spare: int) -> int:
    """Return the row to sample from: the raw one, or a copy with penalties, biases and bans."""
    bans_stops = draw.length < settings.stops_banned_below
    bans = bans_stops or draw.allowed_bits != 0
    if not (settings.penalises or settings.bias_count or bans or settings.filters_early):
        return row
    logits = float32s(copy)
    for token in range(count):
        logits[token] = float32s(row)[token]
    if settings.penalises:
        _penalise(settings, draw, copy, spare)
    for index in range(settings.bias_count):
        logits[int32s(settings.bias_ids)[index]] += float32s(settings.bias_values)[index]
    for index in range(draw.dry_count):
        logits[int32s(draw.dry_ids)[index]] += float32s(draw.dry_values)[index]
    if bans_stops:
        for index in range(settings.stop_count):
            logits[int32s(settings.stop_ids)[index]] = -math.inf
    if draw.allowed_bits:
        for word in range((count + 31) // 32):
            bits = int32s(draw.allowed_bits)[word]
            for bit in range(32):
                token = 32 * word + bit
                logits[token] = logits[token] if bits >> bit & 1 else -math.inf
    return copy


@inlined_helper
def _prefer_timestamps(tag: str, first: int, row: int, count: int, spare: int) -> None:
    """Ban the tokens before `first` if those from there on are together likelier than each."""
    logits = float32s(row)
    best_other = logits[0]
    for token in range(first):
        best_other = max(best_other, logits[token])
    timestamps = round_up(count - first, ROW_LANES)
    for index in range(timestamps):
        float32s(spare)[index] = logits[first + index] if first + index < count else -math.inf
    if exponentiate(tag, spare, spare, timestamps, best_other, 1.0) > 1:
        for token in range(first):
            logits[token] = -math.inf


@inlined_helper
def _filter_early(
    tag: str, settings: Settings, draw: Draw, row: int, count: int, spread: float, weights: int
) -> None:
    """Apply llama.cpp's filters to the candidates. `spread` is the deviation of all logits."""
    if settings.top_n_sigma > 0:
        drop_below(row, row, count, row_peak(tag, row, count) - settings.top_n_sigma * spread)
    if settings.typical_p < 1:
        keep_typical(tag, row, weights, count, settings.typical_p)
    total = weigh(tag, row, weights, count)
    floor = settings.min_p
    if settings.top_p < 1:
        floor = max(floor, nucleus_floor(tag, weights, count, settings.top_p * total))
    drop_below(row, weights, count, floor)
    # No token's draw has a negative position.
    if _uniform(settings.key, -draw.length) < settings.xtc_probability:
        total = weigh(tag, row, weights, count)
        exclude_top_choices(row, weights, count, settings.xtc_threshold * total)


@inlined_helper
def _draw_index(tag: str, weights: int, count: int, floor: float, uniform: float) -> int:
    """Draw among the weights that reach `floor`: first a chunk, then an index within it."""
    total = 0.0
    for start in range(0, count, _DRAW_CHUNK):
        total += mass_from(tag, weights + 4 * start, min(_DRAW_CHUNK, count - start), floor)
    target = uniform * total
    chunk = 0
    rest = 0.0
    for start in range(0, count, _DRAW_CHUNK):
        mass = mass_from(tag, weights + 4 * start, min(_DRAW_CHUNK, count - start), floor)
        if mass > 0 and target >= 0:
            chunk = start
            rest = target
        target -= mass
    chosen = chunk
    for index in range(chunk, min(chunk + _DRAW_CHUNK, count)):
        weight = float32s(weights)[index]
        if weight >= np.float32(floor) and weight > 0 and rest >= 0:
            chosen = index
            rest = rest - weight
    return chosen


@helper
def _keep_drawable(source: int, k: int, floor: float, count: int, scratch: Scratch) -> None:
    """Fill the adjusted row with the logits of candidates whose weight reaches `floor`, and -inf.

    The candidates in `source` are `k` tokens with the scratch row's ids, or all if that is 0.
    """
    logits = float32s(scratch.adjusted)
    if k:
        for token in range(count):
            logits[token] = -math.inf
    for index in range(k if k else count):
        token = int32s(scratch.ids)[index] if k else index
        is_kept = float32s(scratch.weights)[index] >= np.float32(floor)
        logits[token] = float32s(source)[index] if is_kept else -math.inf


@inlined_helper
def _sample(
    tag: str, settings: Settings, draw: Draw, row: int, count: int, scratch: Scratch
) -> int:
    """Draw a token from adjusted logits. Those for processed logprobs are left in that row."""
    ids = scratch.ids
    weights = scratch.weights
    is_greedy = not settings.inverse_temperature
    k = 1 if is_greedy and not settings.filters_early else settings.top_k
    spread = deviation(row, count) if settings.top_n_sigma > 0 else 0.0
    source = row
    candidates = count
    if k:
        select_top(tag, row, count, k, ids)
        source = scratch.top_k_logits
        candidates = round_up(k, ROW_LANES)
        for index in range(candidates):
            float32s(source)[index] = float32s(row)[int32s(ids)[index]] if index < k else -math.inf
    if settings.filters_early and math.isfinite(row_peak(tag, source, candidates)):
        _filter_early(tag, settings, draw, source, candidates, spread, weights)
    peak = row_peak(tag, source, candidates)
    total = exponentiate(
        tag, source, weights, candidates, peak, settings.inverse_temperature or 1.0
    )
    floor = settings.min_p
    uniform = _uniform(settings.key, draw.length)
    if is_greedy:
        floor = 1.0
        uniform = 0.0
    elif settings.filters_early:
        floor = 0.0
    elif settings.top_p < 1:
        floor = max(floor, nucleus_floor(tag, weights, candidates, settings.top_p * total))
    chosen = _draw_index(tag, weights, candidates, floor, uniform)
    token = int(int32s(ids)[chosen]) if k else chosen
    if settings.processes_logprobs and (settings.filters_early or not is_greedy):
        _keep_drawable(source, k, 0.0 if is_greedy else floor, count, scratch)
    return token if math.isfinite(peak) else NO_TOKEN


@inlined_helper
def _score(
    tag: str,
    settings: Settings,
    draw: Draw,
    row: int,
    count: int,
    peak: float,
    scale: float,
    result: int,
    spare: int,
) -> None:
    """Write the logprob and rank of the result's token, the top logprobs and the probes.

    They are those of the row times `scale`.
    """
    logits = float32s(row)
    integers = int32s(result)
    floats = float32s(result)
    mass = np.float64(exponentiate(tag, row, spare, count, peak, scale))
    normaliser = peak * scale + _log(mass)
    floats[LOGPROB] = logits[integers[TOKEN]] * scale - normaliser
    integers[RANK] = 1 + count_above(tag, row, count, logits[integers[TOKEN]])
    if draw.top_logprobs:
        select_top(tag, row, count, draw.top_logprobs, result + 4 * TOP_IDS)
    for index in range(draw.top_logprobs):
        floats[TOP_LOGPROBS + index] = logits[integers[TOP_IDS + index]] * scale - normaliser
    for index in range(settings.probe_count):
        probed = logits[int32s(settings.probe_ids)[index]]
        float32s(draw.probe_output)[index] = probed * scale - normaliser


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
        args = read(SampleArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        count = round_up(args.vocabulary, ROW_LANES)
        ids = scratch + args.stride
        weights = scratch + 2 * args.stride
        rows = Scratch(scratch, ids, weights, scratch + 3 * args.stride)
        for index in range(start, stop):
            draw = read(Draw, args.draws + index * DRAW_BYTES)
            settings = read(Settings, draw.settings)
            row = args.logits + index * args.stride
            result = args.results + 4 * index * RESULT_FIELDS
            for padding in range(args.vocabulary, count):
                float32s(row)[padding] = -math.inf
            peak = row_peak(tag, row, count)
            scale = 1.0
            token = draw.known_token
            if not math.isfinite(peak):
                token = NO_TOKEN
            elif token == NO_TOKEN:
                adjusted = _adjusted(settings, draw, row, count, scratch, ids)
                if settings.first_timestamp:
                    _prefer_timestamps(tag, settings.first_timestamp, adjusted, count, weights)
                    row = adjusted
                    peak = row_peak(tag, row, count)
                token = _sample(tag, settings, draw, adjusted, count, rows)
                if settings.processes_logprobs:
                    row = rows.adjusted if settings.inverse_temperature else adjusted
                    peak = row_peak(tag, row, count)
                    scale = settings.inverse_temperature or 1.0
            int32s(result)[TOKEN] = token
            if draw.top_logprobs >= 0 and token != NO_TOKEN:
                _score(tag, settings, draw, row, count, peak, scale, result, weights)

    return kernel
