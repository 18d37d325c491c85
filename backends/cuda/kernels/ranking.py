# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Finds the best tokens of rows of logits.

A key packs a logit above its token id into 64 bits, so that sorting keys puts the best token
first and gives ties to the lower id. No two are equal, so any sort gives one result. The k best
tokens lie in the k runs of tokens whose own best are the best, so only those need sorting.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(128)
_LAST_ID = tl.constexpr(0x7FFFFFFF)


@triton.jit
def logit_of(key):
    bits = (key >> 32).to(tl.int32)
    return (bits ^ (bits >> 31 & _LAST_ID)).to(tl.float32, bitcast=True)


@triton.jit
def token_of(key):
    return (key & _LAST_ID).to(tl.int32) ^ _LAST_ID


@triton.jit
def _keys(logits, runs, vocabulary: tl.constexpr):
    token = runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
    logit = tl.load(logits + token, mask=token < vocabulary, other=float("-inf"))
    bits = tl.where(logit < float("inf"), logit, float("inf")).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & _LAST_ID)).to(tl.int64) << 32 | (token ^ _LAST_ID).to(tl.int64)


@triton.jit
def best_of_runs(logits, best, vocabulary: tl.constexpr, tile: tl.constexpr):
    """Store the largest key of each run of tokens."""
    count: tl.constexpr = (vocabulary + RUN - 1) // RUN
    row = tl.program_id(0).to(tl.int64)
    runs = tl.program_id(1) * tile + tl.arange(0, tile)
    keys = _keys(logits + row * vocabulary, runs, vocabulary)
    tl.store(best + row * count + runs, tl.max(keys, 1), mask=runs < count)


@triton.jit(do_not_specialize=["count"])
def keys_of_runs(logits, best, keys, count, vocabulary: tl.constexpr, tile: tl.constexpr):
    """Store all keys of the runs that hold each row's `count` keys in `best`."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * tile + tl.arange(0, tile)
    runs = token_of(tl.load(best + row * count + tl.minimum(index, count - 1))) // RUN
    at = (row * count + index[:, None]) * RUN + tl.arange(0, RUN)[None, :]
    tl.store(
        keys + at, _keys(logits + row * vocabulary, runs, vocabulary), (index < count)[:, None]
    )
