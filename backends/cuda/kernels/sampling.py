# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""From rows of logits to tokens and logprobs, by the same rules as on a CPU.

A row's candidates are its best keys in order if it has a top-k, and else all tokens by their ids.
`best` holds each row's `ranked` largest keys.
"""

import triton
import triton.language as tl

from backends.cuda.kernels.jobs import (
    FIRST_PROBE,
    FLOOR,
    INVERSE_TEMPERATURE,
    JOB_FIELDS,
    KNOWN_TOKEN,
    MIN_P,
    PROBES,
    PROCESSES_LOGPROBS,
    RESULT,
    RESULT_HEAD,
    SLOT,
    TOP,
    TOP_K,
    TOP_P,
    UNIFORM,
    float_field,
    int_field,
)
from backends.cuda.kernels.ranking import logit_of, token_of

CHUNK = tl.constexpr(2048)
_ONE_AS_BITS = tl.constexpr(0x3F800000)


@triton.jit
def _candidates(job, leader, vocabulary: tl.constexpr):
    """Return how many tokens there are to draw from: none if the row is greedy or broken."""
    top_k = int_field(job, TOP_K)
    draws = (tl.abs(logit_of(leader)) < float("inf")) & (top_k != 1)
    return tl.where(draws, tl.where(top_k > 0, top_k, vocabulary), 0)


@triton.jit
def _chunk_masses(masses, row, count, vocabulary: tl.constexpr, chunks: tl.constexpr):
    chunk = tl.arange(0, chunks)
    own = masses + row * ((vocabulary + CHUNK - 1) // CHUNK)
    return tl.load(own + chunk, mask=chunk * CHUNK < count, other=0.0).to(tl.float64)


@triton.jit(do_not_specialize=["ranked"])
def weigh(logits, best, jobs, weights, masses, ranked, vocabulary: tl.constexpr):
    """Give a chunk of candidates their weights, with zero for those under the floor."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * CHUNK
    job = jobs + row * JOB_FIELDS
    leader = tl.load(best + row * ranked)
    count = _candidates(job, leader, vocabulary)
    index = first + tl.arange(0, CHUNK)
    if first < count:
        if int_field(job, TOP_K) > 0:
            logit = logit_of(tl.load(best + row * ranked + index, mask=index < count, other=0))
        else:
            logit = tl.load(logits + row * vocabulary + index, mask=index < count, other=0.0)
        weight = tl.exp((logit - logit_of(leader)) * float_field(job, INVERSE_TEMPERATURE))
        weight = tl.where((index < count) & (weight >= float_field(job, FLOOR)), weight, 0.0)
        tl.store(weights + row * vocabulary + index, weight, mask=index < count)
        tl.store(masses + row * tl.num_programs(1) + tl.program_id(1), tl.sum(weight))


@triton.jit(do_not_specialize=["ranked"])
def find_nucleus(
    weights,
    masses,
    best,
    jobs,
    ranked,
    vocabulary: tl.constexpr,
    chunks: tl.constexpr,
    tile: tl.constexpr,
):
    """Set the largest floor that keeps top-p of the mass, by bisection on its bits.

    Each pass keeps only the weights that are still in question, so few passes have much to read.
    """
    row = tl.program_id(0).to(tl.int64)
    job = jobs + row * JOB_FIELDS
    own = weights + row * vocabulary
    count = _candidates(job, tl.load(best + row * ranked), vocabulary)
    if (count > 0) & (tl.load(job + TOP_P) < 1):
        total = tl.sum(_chunk_masses(masses, row, count, vocabulary, chunks))
        wanted = tl.load(job + TOP_P) * total
        # All weights under this add up to less than may be dropped.
        low = ((total - wanted) / (2 * count)).to(tl.float32).to(tl.int32, bitcast=True)
        high = tl.full((), _ONE_AS_BITS, tl.int32)
        while low < high:
            middle = low + (high - low + 1) // 2
            lanes = tl.zeros((tile,), tl.float32)
            left = 0
            for first in range(0, count, tile):
                index = first + tl.arange(0, tile)
                weight = tl.load(own + index, mask=index < count, other=-1.0)
                bits = weight.to(tl.int32, bitcast=True)
                is_open = (bits >= low) & (bits <= high)
                lanes += tl.where(is_open & (bits >= middle), weight, 0.0)
                places = left + tl.cumsum(is_open.to(tl.int32), 0) - 1
                left += tl.sum(is_open.to(tl.int32))
                tl.debug_barrier()
                tl.store(own + places, weight, mask=is_open)
            tl.debug_barrier()
            mass = tl.sum(lanes).to(tl.float64)
            count = left
            enough = mass >= wanted
            low = tl.where(enough, middle, low)
            high = tl.where(enough, high, middle - 1)
            wanted = tl.where(enough, wanted, wanted - mass)
        floor = tl.maximum(float_field(job, MIN_P), low.to(tl.float32, bitcast=True))
        tl.store(job + FLOOR, floor.to(tl.float64))


@triton.jit
def _passing(weights, target):
    """Return the index at which the running sum passes `target`, or the last with any weight."""
    index = tl.arange(0, weights.shape[0])
    passed = tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), index, weights.shape[0])
    return tl.minimum(tl.min(passed), tl.max(tl.where(weights > 0, index, 0)))


@triton.jit(do_not_specialize=["ranked"])
def draw(
    weights,
    masses,
    best,
    jobs,
    results,
    last_tokens,
    ranked,
    vocabulary: tl.constexpr,
    chunks: tl.constexpr,
):
    """Draw a row's token: first a chunk by its mass, then a candidate within it."""
    row = tl.program_id(0).to(tl.int64)
    job = jobs + row * JOB_FIELDS
    leader = tl.load(best + row * ranked)
    count = _candidates(job, leader, vocabulary)
    known = int_field(job, KNOWN_TOKEN)
    token = tl.where(known >= 0, known, token_of(leader))
    if count > 0:
        of_chunks = _chunk_masses(masses, row, count, vocabulary, chunks)
        target = tl.load(job + UNIFORM) * tl.sum(of_chunks)
        chunk = _passing(of_chunks, target)
        target -= tl.sum(tl.where(tl.arange(0, chunks) < chunk, of_chunks, 0.0))
        index = chunk * CHUNK + tl.arange(0, CHUNK)
        kept = tl.load(weights + row * vocabulary + index, mask=index < count, other=0.0)
        token = chunk * CHUNK + _passing(kept, target.to(tl.float32))
        if int_field(job, TOP_K) > 0:
            token = token_of(tl.load(best + row * ranked + token))
    finite = tl.abs(logit_of(leader)) < float("inf")
    tl.store(results + int_field(job, RESULT), tl.where(finite, token, -1).to(tl.float32))
    tl.store(last_tokens + int_field(job, SLOT), tl.where(finite, token, 0), mask=known < 0)


@triton.jit(do_not_specialize=["ranked"])
def keep_drawable(
    adjusted, weights, best, jobs, logits, ranked, vocabulary: tl.constexpr, tile: tl.constexpr
):
    """For processed logprobs, replace a row of raw `logits` with what its token was drawn from."""
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, tile)
    job = jobs + row * JOB_FIELDS
    start = row * vocabulary
    if int_field(job, PROCESSES_LOGPROBS) != 0:
        is_random = tl.load(job + INVERSE_TEMPERATURE) > 0
        top_k = tl.where(is_random, int_field(job, TOP_K), 0)
        # A top-k of 1 has no weights. Without a floor, a weight of zero has only underflowed.
        has_floor = is_random & (top_k != 1) & (float_field(job, FLOOR) > 0)
        by_id = tl.where(top_k == 0, vocabulary, 0)
        weighed = tl.where(has_floor, tl.where(top_k > 0, top_k, vocabulary), 0)
        for first in range(0, vocabulary, tile):
            token = first + lane
            logit = tl.load(adjusted + start + token, mask=token < by_id, other=float("-inf"))
            weight = tl.load(weights + start + token, mask=token < weighed, other=1.0)
            logit = tl.where(weight > 0, logit, float("-inf"))
            tl.store(logits + start + token, logit, mask=token < vocabulary)
        tl.debug_barrier()
        for first in range(0, top_k, tile):
            index = first + lane
            is_listed = index < top_k
            key = tl.load(best + row * ranked + index, mask=is_listed, other=0)
            weight = tl.load(weights + start + index, mask=index < weighed, other=1.0)
            tl.store(logits + start + token_of(key), logit_of(key), mask=is_listed & (weight > 0))


@triton.jit(do_not_specialize=["ranked"])
def score(logits, best, jobs, lists, results, ranked, vocabulary: tl.constexpr, tile: tl.constexpr):
    """Write a row's rank and logprobs. `best` holds the largest keys of these logits."""
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, tile)
    job = jobs + row * JOB_FIELDS
    scored = logits + row * vocabulary
    top = int_field(job, TOP)
    result = results + int_field(job, RESULT)
    token = tl.load(result).to(tl.int32)
    if (top >= 0) & (token >= 0):
        peak = logit_of(tl.load(best + row * ranked))
        inverse = float_field(job, INVERSE_TEMPERATURE)
        scale = tl.where((int_field(job, PROCESSES_LOGPROBS) != 0) & (inverse > 0), inverse, 1.0)
        own = tl.load(scored + token)
        mass = tl.zeros((tile,), tl.float32)
        above = tl.zeros((tile,), tl.int32)
        for first in range(0, vocabulary, tile):
            index = first + lane
            values = tl.load(scored + index, mask=index < vocabulary, other=float("-inf"))
            mass += tl.exp((values - peak) * scale)
            above += (values > own).to(tl.int32)
        log_mass = tl.log(tl.sum(mass))
        tl.store(result + 1, (1 + tl.sum(above)).to(tl.float32))
        tl.store(result + 2, (own - peak) * scale - log_mass)
        key = tl.load(best + row * ranked + lane, mask=lane < top)
        tail = result + RESULT_HEAD
        tl.store(tail + lane, token_of(key).to(tl.float32), mask=lane < top)
        tl.store(tail + top + lane, (logit_of(key) - peak) * scale - log_mass, mask=lane < top)
        count = int_field(job, PROBES)
        ids = lists + int_field(job, FIRST_PROBE)
        for first in range(0, count, tile):
            index = first + lane
            probed = tl.load(scored + tl.load(ids + index, mask=index < count, other=0))
            tl.store(tail + 2 * top + index, (probed - peak) * scale - log_mass, mask=index < count)
