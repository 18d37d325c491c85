# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Penalties, masks and biases on rows of logits.

For each batch slot and token there is a count: twice the times that it was generated, and one more
if it is in the prompt. With a window, it is twice the times that the token is in that window.

A logit that is not finite becomes infinity whatever the bans, so that one look at a row's
best finds a broken row.
"""

import triton
import triton.language as tl

from backends.cuda.kernels.jobs import (
    DRAFTED,
    EXPIRED,
    FIRST_DRAFTED,
    FIRST_TIMESTAMP,
    FREQUENCY,
    JOB_FIELDS,
    KNOWN_TOKEN,
    MASK,
    PENALISES,
    PRESENCE,
    REPETITION,
    SLOT,
    float_field,
    int_field,
)

_LARGEST_LOGIT = tl.constexpr(1e30)


@triton.jit(do_not_specialize=["length"])
def count_tokens(
    entries, last_tokens, counts, length, vocabulary: tl.constexpr, tile: tl.constexpr
):
    """Update the counts. An entry is a slot, a token or -1 for its last one, and a change.

    A change of 1 marks the token as one of the prompt's, however often it comes.
    """
    index = tl.program_id(0) * tile + tl.arange(0, tile)
    present = index < length
    entry = entries + tl.minimum(index, length - 1) * 3
    slot = tl.load(entry)
    token = tl.load(entry + 1)
    change = tl.load(entry + 2)
    token = tl.where(token < 0, tl.load(last_tokens + slot), token)
    at = counts + slot.to(tl.int64) * vocabulary + token
    tl.atomic_add(at, change, mask=present & (change != 1), sem="relaxed")
    tl.atomic_or(at, 1, mask=present & (change == 1), sem="relaxed")


@triton.jit
def adjust(logits, jobs, counts, lists, adjusted, vocabulary: tl.constexpr, tile: tl.constexpr):
    """Copy a row of logits, with its penalties and its mask applied."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * tile + tl.arange(0, tile)
    job = jobs + row * JOB_FIELDS
    present = token < vocabulary
    raw = tl.load(logits + row * vocabulary + token, mask=present, other=0.0)
    logit = raw
    if int_field(job, PENALISES) != 0:
        own = counts + int_field(job, SLOT).to(tl.int64) * vocabulary
        count = tl.load(own + token, mask=present, other=0)
        draft = int_field(job, FIRST_DRAFTED)
        for index in range(int_field(job, DRAFTED)):
            count += tl.where(token == tl.load(lists + draft + index), 2, 0)
        expired = draft + int_field(job, DRAFTED)
        for index in range(int_field(job, EXPIRED)):
            count -= tl.where(token == tl.load(lists + expired + index), 2, 0)
        times = (count >> 1).to(tl.float32)
        repetition = float_field(job, REPETITION)
        logit = tl.where(raw > 0, raw / repetition, raw * repetition)
        logit -= times * float_field(job, FREQUENCY) + tl.minimum(times, 1.0) * float_field(
            job, PRESENCE
        )
        logit = tl.maximum(tl.minimum(logit, _LARGEST_LOGIT), -_LARGEST_LOGIT)
        logit = tl.where(count != 0, logit, raw)
    if int_field(job, MASK) >= 0:
        word = tl.load(lists + int_field(job, MASK) + token // 32, mask=present, other=0)
        logit = tl.where((word >> token % 32) & 1 != 0, logit, float("-inf"))
    logit = tl.where(raw < float("inf"), logit, float("inf"))
    tl.store(adjusted + row * vocabulary + token, logit, mask=present)


@triton.jit(do_not_specialize=["length"])
def add_biases(entries, adjusted, length, tile: tl.constexpr):
    """Add biases. An entry is a place among the logits, which comes only once, and a bias."""
    index = tl.program_id(0) * tile + tl.arange(0, tile)
    entry = entries + tl.minimum(index, length - 1) * 2
    at = adjusted + tl.load(entry).to(tl.int64)
    logit = tl.load(at)
    biased = tl.where(logit < float("inf"), logit + tl.load(entry + 1).to(tl.float32), logit)
    tl.store(at, biased, mask=index < length)


@triton.jit
def prefer_timestamps(adjusted, logits, jobs, vocabulary: tl.constexpr, tile: tl.constexpr):
    """Ban a row's other tokens if its timestamps are together likelier than each of those.

    The row also replaces the raw `logits`, since its token is scored after all masks.
    """
    row = tl.program_id(0).to(tl.int64)
    job = jobs + row * JOB_FIELDS
    own = adjusted + row * vocabulary
    first_timestamp = int_field(job, FIRST_TIMESTAMP)
    lane = tl.arange(0, tile)
    if (first_timestamp > 0) & (int_field(job, KNOWN_TOKEN) < 0):
        others = tl.full((tile,), -_LARGEST_LOGIT, tl.float32)
        for first in range(0, first_timestamp, tile):
            is_other = first + lane < first_timestamp
            logit = tl.load(own + first + lane, mask=is_other, other=float("-inf"))
            others = tl.maximum(others, logit)
        best_other = tl.max(others)
        mass = tl.zeros((tile,), tl.float32)
        for first in range(first_timestamp, vocabulary, tile):
            logit = tl.load(own + first + lane, mask=first + lane < vocabulary, other=float("-inf"))
            mass += tl.exp(logit - best_other)
        banned_below = tl.where(tl.sum(mass) > 1, first_timestamp, 0)
        for first in range(0, vocabulary, tile):
            token = first + lane
            logit = tl.load(own + token, mask=token < vocabulary, other=0.0)
            logit = tl.where(token < banned_below, float("-inf"), logit)
            tl.store(own + token, logit, mask=token < vocabulary)
            tl.store(logits + row * vocabulary + token, logit, mask=token < vocabulary)
