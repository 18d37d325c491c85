"""What sampling keeps for each running sequence, so that a step need not work it out again."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray
from triton import cdiv

from backends.cuda.gpu import Gpu
from backends.cuda.kernels import jobs, penalties
from backends.cuda.kernels.launch import launch
from backends.cuda.shares import Integers
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice

_TILE = 1024
_UNKNOWN = np.iinfo(np.int64).max
# What a token adds to its count; see `kernels.penalties`.
_IN_PROMPT = 1
_COUNTED = 2


def window_start(length: int, window: int | None) -> int:
    """The index of the first token that is penalised after `length` tokens."""
    return 0 if window is None else max(0, length - window)


class Seats:
    def __init__(self, gpu: Gpu, vocabulary: int, last_tokens: torch.Tensor) -> None:
        self._gpu, self._vocabulary, self.last_tokens = gpu, vocabulary, last_tokens
        count = len(last_tokens)
        self._taken: dict[SequenceContext, int] = {}
        self._free = list(range(count))
        self.jobs = np.zeros((count, jobs.JOB_FIELDS.value))
        self.keys = np.zeros(count, np.uint64)
        # The logprobs to report for the prompt and for the reply, or -1 for none.
        self.tops = np.zeros((count, 2), np.int64)
        # [token, bias], before `min_tokens` and from there on.
        self.biases: dict[int, tuple[NDArray[np.float64], NDArray[np.float64]]] = {}
        self.has_lists = np.zeros(count, bool)
        self.counts = torch.zeros(count, vocabulary, dtype=torch.int32, device=gpu.device)
        self._counted = np.full(count, _UNKNOWN)

    def of(self, step: list[Slice]) -> Integers:
        taken = self._taken
        contexts = (piece.context for piece in step)
        return np.array([taken[each] if each in taken else self._seat(each) for each in contexts])

    def release(self, context: SequenceContext) -> None:
        if (seat := self._taken.pop(context, None)) is not None:
            self._free.append(seat)
            self.biases.pop(seat, None)

    def forget_counts(self) -> None:
        self._counted[:] = _UNKNOWN

    def count(self, step: list[Slice], seats: Integers, lengths: Integers) -> None:
        """Brings each slice's counts up to its first `lengths` tokens; 0 leaves them alone."""
        [chosen] = np.nonzero(self.jobs[seats, jobs.PENALISES.value] * lengths)
        entries = list[int]()
        columns = chosen, seats[chosen], self._counted[seats[chosen]], lengths[chosen]
        for index, seat, counted, length in np.stack(columns, 1).tolist():
            tokens, prompt_length = step[index].tokens, step[index].prompt_length
            window = step[index].context.params.penalty_window
            if counted > length:
                self.counts[seat].zero_()
                counted = 0
            first = window_start(length, window)
            for at in range(window_start(counted, window), min(first, counted)):
                entries += seat, tokens[at], -_COUNTED
            for at in range(max(first, counted), length):
                change = _IN_PROMPT if window is None and at < prompt_length else _COUNTED
                entries += seat, tokens[at] if at < len(tokens) else -1, change
        self._counted[seats[chosen]] = lengths[chosen]
        if length := len(entries) // 3:
            on_device = self._gpu.upload(np.array(entries, np.int32))
            launch(penalties.count_tokens, cdiv(length, _TILE))(
                on_device, self.last_tokens, self.counts, length, self._vocabulary, _TILE
            )

    def _seat(self, context: SequenceContext) -> int:
        seat = self._taken[context] = self._free.pop()
        params, inverse = context.params, context.inverse_temperature
        frequency, presence = params.frequency_penalty or 0, params.presence_penalty or 0
        fields = {
            jobs.KNOWN_TOKEN: -1,
            jobs.SEAT: seat,
            jobs.INVERSE_TEMPERATURE: inverse,
            jobs.TOP_K: context.top_k(self._vocabulary) if inverse else 1,
            jobs.TOP_P: context.top_p,
            jobs.MIN_P: params.min_p or 0,
            # Top-p is a share of all the mass.
            jobs.FLOOR: (params.min_p or 0) if context.top_p >= 1 else 0,
            jobs.PENALISES: params.penalises,
            jobs.REPETITION: params.repetition,
            jobs.FREQUENCY: frequency,
            jobs.PRESENCE: presence,
            jobs.MASK: -1,
            jobs.PROBES: len(context.probe_ids),
        }
        self.jobs[seat, [each.value for each in fields]] = [*fields.values()]
        self.keys[seat], self._counted[seat] = context.key % 2**64, _UNKNOWN
        asked = context.prompt_logprobs, context.logprobs
        self.tops[seat] = [-1 if each is None else each for each in asked]
        self.has_lists[seat] = bool(context.probe_ids or context.allowed_tokens)
        bans = dict.fromkeys(context.stop_ids if params.min_tokens else (), -math.inf)
        biases = context.biases
        if biases or bans:
            early, late = (
                np.array([*each.items()], np.float64).reshape(-1, 2)
                for each in ({**biases, **bans}, biases)
            )
            self.biases[seat] = early, late
        return seat
