# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The table that tells the sampling kernels about each row of logits, in float64."""

import triton
import triton.language as tl

KNOWN_TOKEN, UNIFORM, SEAT = (tl.constexpr(column) for column in range(3))
INVERSE_TEMPERATURE, TOP_K, TOP_P, MIN_P, FLOOR = (tl.constexpr(column) for column in range(3, 8))
PENALISES, REPETITION, FREQUENCY, PRESENCE = (tl.constexpr(column) for column in range(8, 12))
# These lie in one array of lists. A draft is the tokens that the seat's counts do not have yet.
MASK, FIRST_DRAFTED, DRAFTED, FIRST_PROBE, PROBES = (tl.constexpr(at) for at in range(12, 17))
TOP, RESULT = tl.constexpr(17), tl.constexpr(18)
# How many tokens the draft pushes out of the penalties' window. They follow it in its list.
EXPIRED = tl.constexpr(19)
# Even, so that every job is aligned alike.
JOB_FIELDS = tl.constexpr(20)
# A result is a token, its rank, its logprob, the top ids, the top logprobs and the probes.
RESULT_HEAD = tl.constexpr(3)


@triton.jit
def whole(job, field: tl.constexpr):
    return tl.load(job + field).to(tl.int32)


@triton.jit
def real(job, field: tl.constexpr):
    return tl.load(job + field).to(tl.float32)
