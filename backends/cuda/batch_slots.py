"""Each running sequence's batch slot, which holds what sampling needs from step to step."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray
from triton import cdiv

from backends.cuda.attention_plan import Integers
from backends.cuda.gpu import Gpu
from backends.cuda.kernels import jobs, penalties
from backends.cuda.kernels.launch import launch
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice

_TILE = 1024
_UNKNOWN = np.iinfo(np.int64).max
# What a token adds to its count; see `kernels.penalties`.
_IN_PROMPT = 1
_COUNTED = 2


def window_start(length: int, window: int | None) -> int:
    """Return the index of the first token that is penalised after `length` tokens."""
    return 0 if window is None else max(0, length - window)


class BatchSlots:
    """Arrays with a row for each batch slot. A sequence takes one at its first step."""

    def __init__(self, gpu: Gpu, vocabulary: int, last_tokens: torch.Tensor) -> None:
        self._gpu = gpu
        self._vocabulary = vocabulary
        self.last_tokens = last_tokens
        count = len(last_tokens)
        self._taken: dict[SequenceContext, int] = {}
        self._free = list(range(count))
        # The fields of a job that stay the same for a whole sequence.
        self.jobs = np.zeros((count, jobs.JOB_FIELDS.value))
        self.keys = np.zeros(count, np.uint64)
        # The logprobs to report for the prompt and for the reply, or -1 for none.
        self.tops = np.zeros((count, 2), np.int64)
        # [token, bias], before `min_tokens` and from there on.
        self.biases: dict[int, tuple[NDArray[np.float64], NDArray[np.float64]]] = {}
        self.has_lists = np.zeros(count, bool)
        self.has_dry = np.zeros(count, bool)
        # Of each token, for the penalties, over the first `_counted` tokens of the sequence.
        self.counts = torch.zeros(count, vocabulary, dtype=torch.int32, device=gpu.device)
        self._counted = np.full(count, _UNKNOWN)

    def of(self, step: list[Slice]) -> Integers:
        """Return each slice's batch slot."""
        taken = self._taken
        for slice_ in step:
            if slice_.context not in taken:
                self._assign(slice_.context)
        return np.array([taken[slice_.context] for slice_ in step])

    def release(self, context: SequenceContext) -> None:
        slot = self._taken.pop(context, None)
        if slot is not None:
            self._free.append(slot)
            self.biases.pop(slot, None)

    def forget_counts(self) -> None:
        """Have all counts made anew, after a step that may have left them half done."""
        self._counted[:] = _UNKNOWN

    def count(self, step: list[Slice], slots: Integers, lengths: Integers) -> None:
        """Bring each slice's counts up to its first `lengths` tokens. 0 leaves them alone."""
        penalises = self.jobs[slots, jobs.PENALISES.value] != 0
        entries: list[int] = []
        for index in np.flatnonzero(penalises & (lengths > 0)).tolist():
            entries += self._count_changes(step[index], int(slots[index]), int(lengths[index]))
        if not entries:
            return
        count = len(entries) // 3
        on_device = self._gpu.upload(np.array(entries, np.int32))
        launch(penalties.count_tokens, cdiv(count, _TILE))(
            on_device, self.last_tokens, self.counts, count, self._vocabulary, _TILE
        )

    def _count_changes(self, slice_: Slice, slot: int, length: int) -> list[int]:
        """Return the entries for `count_tokens` that bring one slot up to `length` tokens."""
        tokens = slice_.tokens
        window = slice_.context.params.penalty_window
        counted = int(self._counted[slot])
        self._counted[slot] = length
        if counted > length:
            self.counts[slot].zero_()
            counted = 0
        first = window_start(length, window)
        entries: list[int] = []
        for position in range(window_start(counted, window), min(first, counted)):
            entries += slot, tokens[position], -_COUNTED
        for position in range(max(first, counted), length):
            is_prompt = window is None and position < slice_.prompt_length
            # A step that runs ahead counts a token that only the GPU has yet.
            token = tokens[position] if position < len(tokens) else -1
            entries += slot, token, _IN_PROMPT if is_prompt else _COUNTED
        return entries

    def _assign(self, context: SequenceContext) -> None:
        slot = self._free.pop()
        self._taken[context] = slot
        params = context.params
        inverse = context.inverse_temperature
        min_p = params.min_p or 0
        fields = {
            jobs.KNOWN_TOKEN: -1,
            jobs.SLOT: slot,
            jobs.INVERSE_TEMPERATURE: inverse,
            jobs.TOP_K: context.top_k(self._vocabulary) if inverse else 1,
            jobs.TOP_P: context.top_p,
            jobs.MIN_P: min_p,
            # Top-p is a share of all the mass, so with it the floor is set later.
            jobs.FLOOR: min_p if context.top_p >= 1 else 0,
            jobs.PENALISES: params.penalises,
            jobs.REPETITION: params.repetition,
            jobs.FREQUENCY: params.frequency_penalty or 0,
            jobs.PRESENCE: params.presence_penalty or 0,
            jobs.MASK: -1,
            jobs.PROBES: len(context.probe_ids),
            jobs.FILTERS_EARLY: context.filters_early,
            jobs.SIGMAS: params.top_n_sigma or 0,
            jobs.EARLY_TOP_K: context.top_k(self._vocabulary) if context.filters_early else 0,
            jobs.TYPICAL_P: context.typical_p,
            jobs.EARLY_TOP_P: context.top_p,
            jobs.EARLY_MIN_P: min_p,
            jobs.XTC_PROBABILITY: params.xtc_probability or 0,
            jobs.XTC_THRESHOLD: context.xtc_threshold,
            jobs.FIRST_TIMESTAMP: context.first_timestamp,
            jobs.PROCESSES_LOGPROBS: context.processes_logprobs,
        }
        if context.filters_early:
            fields |= {jobs.TOP_P: 1, jobs.MIN_P: 0, jobs.FLOOR: 0}
        self.jobs[slot, [field.value for field in fields]] = list(fields.values())
        self.keys[slot] = context.key % 2**64
        self._counted[slot] = _UNKNOWN
        asked = (context.prompt_logprobs, context.logprobs)
        self.tops[slot] = [-1 if count is None else count for count in asked]
        self.has_lists[slot] = bool(context.probe_ids or context.allowed_tokens)
        self.has_dry[slot] = context.dry is not None
        biases = context.biases
        bans = dict.fromkeys(context.stop_ids, -math.inf) if params.min_tokens else {}
        if biases or bans:
            self.biases[slot] = (_as_pairs(biases | bans), _as_pairs(biases))


def _as_pairs(biases: dict[int, float]) -> NDArray[np.float64]:
    return np.array(list(biases.items()), np.float64).reshape(-1, 2)
