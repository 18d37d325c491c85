# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""llama.cpp's filters, by the same rules as on a CPU.

Each keeps an interval of logits. So they narrow one interval, and the row is written once.
"""

import triton
import triton.language as tl

from backends.cuda.kernels.jobs import (
    EARLY_MIN_P,
    EARLY_TOP_K,
    EARLY_TOP_P,
    FILTERS_EARLY,
    JOB_FIELDS,
    SIGMAS,
    TYPICAL_P,
    XTC_THRESHOLD,
    float_field,
    int_field,
)
from backends.cuda.kernels.ranking import logit_of, token_of

_ONE_AS_BITS = tl.constexpr(0x3F800000)
_LARGEST_AS_BITS = tl.constexpr(0x7F7FFFFF)
_LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def _as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _deviation(own, vocabulary: tl.constexpr, tile: tl.constexpr):
    """Return the standard deviation of the logits that are not banned."""
    counts = tl.zeros((tile,), tl.int32)
    sums = tl.zeros((tile,), tl.float64)
    squares = tl.zeros((tile,), tl.float64)
    for first in range(0, vocabulary, tile):
        token = first + tl.arange(0, tile)
        logit = tl.load(own + token, mask=token < vocabulary, other=float("-inf"))
        is_allowed = logit > float("-inf")
        wide = tl.where(is_allowed, logit, 0.0).to(tl.float64)
        counts += is_allowed.to(tl.int32)
        sums += wide
        squares += wide * wide
    mean = tl.sum(sums) / tl.sum(counts)
    return tl.sqrt(tl.maximum(tl.sum(squares) / tl.sum(counts) - mean * mean, 0.0))


@triton.jit
def _survey(candidates, low, high, floor, centre, reach, tile: tl.constexpr):
    """Return the mass, the sum of weighted logits, and the least and the largest logit.

    It counts the candidates from `low` to `high` whose weight reaches `floor`, and which lie within
    `reach` of `centre`. A logit of `high` has the weight 1.
    """
    own, keys, top_k, count = candidates
    masses = tl.zeros((tile,), tl.float32)
    moments = tl.zeros((tile,), tl.float32)
    least = tl.full((tile,), float("inf"), tl.float32)
    largest = tl.full((tile,), float("-inf"), tl.float32)
    for first in range(0, count, tile):
        index = first + tl.arange(0, tile)
        if top_k > 0:
            logit = logit_of(tl.load(keys + index, mask=index < count, other=0))
        else:
            logit = tl.load(own + index, mask=index < count, other=0.0)
        counts = (index < count) & (logit >= low) & (logit <= high)
        logit = tl.where(counts, logit, high)
        weight = tl.exp(logit - high)
        counts &= (weight > 0) & (weight >= floor) & (tl.abs(logit - centre) <= reach)
        masses += tl.where(counts, weight, 0.0)
        moments += tl.where(counts, weight * logit, 0.0)
        least = tl.where(counts, tl.minimum(least, logit), least)
        largest = tl.where(counts, tl.maximum(largest, logit), largest)
    return tl.sum(masses), tl.sum(moments), tl.min(least), tl.max(largest)


@triton.jit
def _from_floor(candidates, low, high, floor, tile: tl.constexpr):
    """Return the mass and the least logit of the candidates whose weight reaches `floor`."""
    mass, _, least, _ = _survey(candidates, low, high, floor, high, _LARGEST, tile)
    return mass, least


@triton.jit
def _typical(candidates, low, high, share, tile: tl.constexpr):
    """Return the narrowest interval around the expected logit whose mass passes `share`."""
    total, moment, _, _ = _survey(candidates, low, high, 0.0, high, _LARGEST, tile)
    centre = moment / total
    short = tl.full((), 0, tl.int32)
    enough = tl.full((), _LARGEST_AS_BITS, tl.int32)
    while short < enough:
        middle = short + (enough - short) // 2
        mass, _, _, _ = _survey(candidates, low, high, 0.0, centre, _as_float(middle), tile)
        enough = tl.where(mass > share * total, middle, enough)
        short = tl.where(mass > share * total, short, middle + 1)
    _, _, least, largest = _survey(candidates, low, high, 0.0, centre, _as_float(enough), tile)
    return least, largest


@triton.jit
def _nucleus_floor(candidates, low, high, share, tile: tl.constexpr):
    total, _ = _from_floor(candidates, low, high, 0.0, tile)
    enough = tl.full((), 0, tl.int32)
    highest = tl.full((), _ONE_AS_BITS, tl.int32)
    while enough < highest:
        middle = enough + (highest - enough + 1) // 2
        mass, _ = _from_floor(candidates, low, high, _as_float(middle), tile)
        enough = tl.where(mass >= share * total, middle, enough)
        highest = tl.where(mass >= share * total, highest, middle - 1)
    return _as_float(enough)


@triton.jit(do_not_specialize=["ranked"])
def filter_early(logits, best, jobs, ranked, vocabulary: tl.constexpr, tile: tl.constexpr):
    """Ban the tokens of a row that its filters drop. `best` has its `ranked` largest keys."""
    row = tl.program_id(0).to(tl.int64)
    job = jobs + row * JOB_FIELDS
    own = logits + row * vocabulary
    keys = best + row * ranked
    high = logit_of(tl.load(keys))
    if (int_field(job, FILTERS_EARLY) != 0) & (tl.abs(high) < float("inf")):
        top_k = int_field(job, EARLY_TOP_K)
        candidates = (own, keys, top_k, tl.where(top_k > 0, top_k, vocabulary))
        low = tl.full((), -_LARGEST, tl.float32)
        if tl.load(job + SIGMAS) > 0:
            spread = tl.load(job + SIGMAS) * _deviation(own, vocabulary, tile)
            low = (high - spread).to(tl.float32)
        if tl.load(job + TYPICAL_P) < 1:
            low, high = _typical(candidates, low, high, float_field(job, TYPICAL_P), tile)
        floor = float_field(job, EARLY_MIN_P)
        if tl.load(job + EARLY_TOP_P) < 1:
            share = float_field(job, EARLY_TOP_P)
            floor = tl.maximum(floor, _nucleus_floor(candidates, low, high, share, tile))
        total, least = _from_floor(candidates, low, high, floor, tile)
        if floor > 0:
            low = least
        if tl.load(job + XTC_THRESHOLD) <= 0.5:
            threshold = float_field(job, XTC_THRESHOLD) * total
            _, least = _from_floor(candidates, low, high, threshold, tile)
            high = tl.minimum(high, least)

        last = tl.load(keys + tl.maximum(top_k, 1) - 1)
        tl.debug_barrier()
        for first in range(0, vocabulary, tile):
            token = first + tl.arange(0, tile)
            logit = tl.load(own + token, mask=token < vocabulary, other=0.0)
            ties_with_last = (logit == logit_of(last)) & (token <= token_of(last))
            is_candidate = (top_k == 0) | (logit > logit_of(last)) | ties_with_last
            stays = is_candidate & (logit >= low) & (logit <= high)
            tl.store(own + token, tl.where(stays, logit, float("-inf")), mask=token < vocabulary)
