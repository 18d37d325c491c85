# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The table that tells the sampling kernels about each row of logits, in float64."""

import triton
import triton.language as tl

KNOWN_TOKEN = tl.constexpr(0)  # The token to score, or -1 to draw one.
UNIFORM = tl.constexpr(1)  # The draw's random number.
SLOT = tl.constexpr(2)  # The sequence's batch slot.
INVERSE_TEMPERATURE = tl.constexpr(3)
TOP_K = tl.constexpr(4)
TOP_P = tl.constexpr(5)
MIN_P = tl.constexpr(6)
FLOOR = tl.constexpr(7)  # The least weight that top-p and min-p keep.
PENALISES = tl.constexpr(8)
REPETITION = tl.constexpr(9)
FREQUENCY = tl.constexpr(10)
PRESENCE = tl.constexpr(11)
# The mask, the draft and the probes lie in one array of lists. These say where, and how long.
MASK = tl.constexpr(12)  # -1 for none.
FIRST_DRAFTED = tl.constexpr(13)  # The draft is the tokens that the slot's counts do not have yet.
DRAFTED = tl.constexpr(14)
FIRST_PROBE = tl.constexpr(15)
PROBES = tl.constexpr(16)
TOP = tl.constexpr(17)  # The number of top logprobs, or -1 for no logprobs at all.
RESULT = tl.constexpr(18)  # Where its result starts.
# How many tokens the draft pushes out of the penalties' window. They follow it in its list.
EXPIRED = tl.constexpr(19)
# For llama.cpp's order, in which these filters come before the temperature.
FILTERS_EARLY = tl.constexpr(20)
SIGMAS = tl.constexpr(21)
EARLY_TOP_K = tl.constexpr(22)
TYPICAL_P = tl.constexpr(23)
EARLY_TOP_P = tl.constexpr(24)
EARLY_MIN_P = tl.constexpr(25)
XTC_PROBABILITY = tl.constexpr(26)
XTC_THRESHOLD = tl.constexpr(27)  # 1 where chance has left XTC out.
FIRST_TIMESTAMP = tl.constexpr(28)  # 0 for none.
PROCESSES_LOGPROBS = tl.constexpr(29)
# Even, so that every job is aligned alike.
JOB_FIELDS = tl.constexpr(30)
# A result is a token, its rank, its logprob, the top ids, the top logprobs and the probes.
RESULT_HEAD = tl.constexpr(3)


@triton.jit
def int_field(job, field: tl.constexpr):
    return tl.load(job + field).to(tl.int32)


@triton.jit
def float_field(job, field: tl.constexpr):
    return tl.load(job + field).to(tl.float32)
