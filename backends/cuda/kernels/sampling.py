# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""From rows of logits to tokens and raw logprobs, by the same rules as on a CPU.

A key packs a logit above its token id into 64 bits, so that sorting keys puts the best token
first and gives ties to the lower id. No two are equal, so any sort gives one result.
"""

import triton
import triton.language as tl

# The columns of a row's job, which is a float64 table.
KNOWN_TOKEN, UNIFORM = tl.constexpr(0), tl.constexpr(1)
INVERSE_TEMPERATURE, TOP_K, TOP_P, MIN_P = (tl.constexpr(column) for column in range(2, 6))
REPETITION, FREQUENCY, PRESENCE = (tl.constexpr(column) for column in range(6, 9))
MASK, TOP, FIRST_PROBE, PROBES, RESULT = (tl.constexpr(column) for column in range(9, 14))
JOB_FIELDS = tl.constexpr(14)
# An edit is a row, a token, its count among the generated tokens (-1 if unseen) and a bias.
EDIT_FIELDS = tl.constexpr(4)
# A result is a token, its rank, its logprob, the top ids, the top logprobs and the probes.
RESULT_HEAD = tl.constexpr(3)

_LAST_ID = tl.constexpr(0x7FFFFFFF)
_ONE_AS_BITS = tl.constexpr(0x3F800000)
_LARGEST_LOGIT = tl.constexpr(1e30)


@triton.jit
def _whole(job, field: tl.constexpr):
    return tl.load(job + field).to(tl.int32)


@triton.jit
def _real(job, field: tl.constexpr):
    return tl.load(job + field).to(tl.float32)


@triton.jit
def _key(raw, adjusted, token):
    # NaN sorts first, as infinity, whatever the bans: one look finds a broken row.
    bits = tl.where(raw < float("inf"), adjusted, float("inf")).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & _LAST_ID)).to(tl.int64) << 32 | (token ^ _LAST_ID).to(tl.int64)


@triton.jit
def _logit_of(key):
    bits = (key >> 32).to(tl.int32)
    return (bits ^ (bits >> 31 & _LAST_ID)).to(tl.float32, bitcast=True)


@triton.jit
def _token_of(key):
    return (key & _LAST_ID).to(tl.int32) ^ _LAST_ID


@triton.jit
def _masked(logit, job, masks, token, present, vocabulary: tl.constexpr):
    index = _whole(job, MASK)
    at = masks + index * ((vocabulary + 31) // 32) + token // 32
    word = tl.load(at, mask=tl.where(present, index, -1) >= 0, other=-1)
    return tl.where((word >> token % 32) & 1 != 0, logit, float("-inf"))


@triton.jit
def make_keys(logits, jobs, masks, keys, vocabulary: tl.constexpr, tile: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    present = token < vocabulary
    raw = tl.load(logits + row * vocabulary + token, mask=present, other=0.0)
    logit = raw
    if masks is not None:
        logit = _masked(raw, jobs + row * JOB_FIELDS, masks, token, present, vocabulary)
    tl.store(keys + row * vocabulary + token, _key(raw, logit, token), mask=present)


@triton.jit(do_not_specialize=["count"])
def edit_keys(
    logits, jobs, masks, edits, keys, count, vocabulary: tl.constexpr, tile: tl.constexpr
):
    """Penalties, bias and bans. No token of a row has more than one edit."""
    index = tl.program_id(0) * tile + tl.arange(0, tile)
    present, edit = index < count, edits + tl.minimum(index, count - 1) * EDIT_FIELDS
    row, token, times = _whole(edit, 0).to(tl.int64), _whole(edit, 1), _real(edit, 2)
    job, raw = jobs + row * JOB_FIELDS, tl.load(logits + row * vocabulary + token)
    repetition = _real(job, REPETITION)
    logit = tl.where(raw > 0, raw / repetition, raw * repetition)
    logit -= times * _real(job, FREQUENCY) + tl.minimum(times, 1.0) * _real(job, PRESENCE)
    logit = tl.maximum(tl.minimum(logit, _LARGEST_LOGIT), -_LARGEST_LOGIT)
    logit = tl.where(times >= 0, logit, raw) + _real(edit, 3)
    logit = _masked(logit, job, masks, token, present, vocabulary)
    tl.store(keys + row * vocabulary + token, _key(raw, logit, token), mask=present)


@triton.jit
def _kept(weights, first, count, floor, tile: tl.constexpr):
    index = first + tl.arange(0, tile)
    values = tl.load(weights + index, mask=index < count, other=0.0)
    return tl.where(values >= floor, values, 0.0)


@triton.jit
def _mass(weights, count, floor, tile: tl.constexpr):
    lanes = tl.zeros((tile,), tl.float32)
    for first in range(0, count, tile):
        lanes += _kept(weights, first, count, floor, tile)
    return tl.sum(lanes)


@triton.jit
def _nucleus_floor(weights, count, share, tile: tl.constexpr):
    """The largest floor that keeps `share` of the mass, by bisection on its bits."""
    wanted = share * _mass(weights, count, 0.0, tile)
    low, high = tl.full((), 0, tl.int32), tl.full((), _ONE_AS_BITS, tl.int32)
    while low < high:
        middle = low + (high - low + 1) // 2
        enough = _mass(weights, count, middle.to(tl.float32, bitcast=True), tile) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _draw_index(weights, count, floor, uniform, tile: tl.constexpr):
    target = uniform * _mass(weights, count, floor, tile).to(tl.float64)
    chunk, rest = tl.full((), 0, tl.int32), tl.full((), 0, tl.float32)
    for first in range(0, count, tile):
        mass = tl.sum(_kept(weights, first, count, floor, tile))
        reached = (mass > 0) & (target >= 0)
        chunk, rest = (
            tl.where(reached, first, chunk),
            tl.where(reached, target.to(tl.float32), rest),
        )
        target -= mass.to(tl.float64)
    kept, lane = _kept(weights, chunk, count, floor, tile), tl.arange(0, tile)
    passed = tl.min(tl.where((kept > 0) & (tl.cumsum(kept, 0) > rest), lane, tile))
    return chunk + tl.minimum(passed, tl.max(tl.where(kept > 0, lane, 0)))


@triton.jit(do_not_specialize=["ranked"])
def draw(keys, best, jobs, scratch, results, ranked, vocabulary: tl.constexpr, tile: tl.constexpr):
    """`best` holds each row's `ranked` largest keys, in order."""
    row = tl.program_id(0).to(tl.int64)
    job, weights = jobs + row * JOB_FIELDS, scratch + row * vocabulary
    leader = tl.load(best + row * ranked)
    peak, known, top_k = _logit_of(leader), _whole(job, KNOWN_TOKEN), _whole(job, TOP_K)
    finite = tl.abs(peak) < float("inf")
    token = tl.where(known >= 0, known, _token_of(leader))
    if finite & (top_k != 1):
        count, inverse = tl.where(top_k > 0, top_k, vocabulary), _real(job, INVERSE_TEMPERATURE)
        for first in range(0, count, tile):
            index = first + tl.arange(0, tile)
            of_best = tl.load(best + row * ranked + index, mask=index < top_k, other=0)
            everything = index < tl.where(top_k > 0, 0, count)
            of_all = tl.load(keys + row * vocabulary + index, mask=everything, other=0)
            weight = tl.exp((_logit_of(of_best | of_all) - peak) * inverse)
            tl.store(weights + index, weight, mask=index < count)
        tl.debug_barrier()
        floor, top_p = _real(job, MIN_P), _real(job, TOP_P)
        if top_p < 1:
            floor = tl.maximum(floor, _nucleus_floor(weights, count, top_p, tile))
        chosen = _draw_index(weights, count, floor, tl.load(job + UNIFORM), tile)
        key = tl.load(best + row * ranked + chosen, mask=top_k > 0, other=0)
        token = tl.where(top_k > 0, _token_of(key), chosen)
    tl.store(results + _whole(job, RESULT), tl.where(finite, token, -1).to(tl.float32))


@triton.jit(do_not_specialize=["ranked"])
def score(
    logits, best, jobs, probes, results, ranked, vocabulary: tl.constexpr, tile: tl.constexpr
):
    """`best` holds the largest keys of the raw logits."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, tile)
    job, raw = jobs + row * JOB_FIELDS, logits + row * vocabulary
    top, result = _whole(job, TOP), results + _whole(job, RESULT)
    token = tl.load(result).to(tl.int32)
    if (top >= 0) & (token >= 0):
        peak, own = _logit_of(tl.load(best + row * ranked)), tl.load(raw + token)
        mass, above = tl.zeros((tile,), tl.float32), tl.zeros((tile,), tl.int32)
        for first in range(0, vocabulary, tile):
            index = first + lane
            values = tl.load(raw + index, mask=index < vocabulary, other=float("-inf"))
            mass += tl.exp(values - peak)
            above += (values > own).to(tl.int32)
        log_mass = tl.log(tl.sum(mass))
        tl.store(result + 1, (1 + tl.sum(above)).to(tl.float32))
        tl.store(result + 2, own - peak - log_mass)
        key, tail = tl.load(best + row * ranked + lane, mask=lane < top), result + RESULT_HEAD
        tl.store(tail + lane, _token_of(key).to(tl.float32), mask=lane < top)
        tl.store(tail + top + lane, _logit_of(key) - peak - log_mass, mask=lane < top)
        count, ids = _whole(job, PROBES), probes + _whole(job, FIRST_PROBE)
        for first in range(0, count, tile):
            index = first + lane
            probed = tl.load(raw + tl.load(ids + index, mask=index < count, other=0))
            tl.store(tail + 2 * top + index, probed - peak - log_mass, mask=index < count)
