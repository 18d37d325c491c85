"""Describes a step's rows of logits to the sampling kernels, and reads their results."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from backends.cuda.attention_plan import Integers, expand_counts
from backends.cuda.batch_slots import BatchSlots, window_start
from backends.cuda.kernels import jobs as fields
from backends.runtime.jobs import by_slice
from scheduler.arithmetic import ceil_div
from scheduler.step import Slice, Token

_HEAD = int(fields.RESULT_HEAD.value)


def uniform(keys: NDArray[np.uint64], positions: Integers) -> NDArray[np.float64]:
    """Return SplitMix64's output number `position` for each key, in [0, 1), as on a CPU."""
    state = keys + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(((state ^ state >> 31) >> 11) * 2.0**-53)


class Jobs:
    """A job for each row of logits, as the table that `kernels.jobs` describes.

    NumPy fills it. Python visits only the rows that are scored, drafted, masked, biased or probed.
    """

    def __init__(self, step: list[Slice], slots: BatchSlots, vocabulary: int) -> None:
        self._step = step
        self._slots = slots
        self._vocabulary = vocabulary

        # These have a value for each slice.
        bounds = [
            (slice_.start, slice_.end, slice_.logits_from, slice_.logits_end, slice_.sample_from)
            for slice_ in step
        ]
        start, end, logits_from, logits_end, sample_from = np.array(bounds, np.int64).T
        prompt_lengths = np.array([slice_.prompt_length for slice_ in step])
        self.slot_of_slice = slots.of(step)
        samples = logits_end > np.maximum(logits_from, sample_from)
        # How many tokens are no draft, or 0 for a slice that samples nothing.
        self.certain_lengths = np.where(samples, sample_from + 1, 0)

        # And these for each job.
        self._slice_indices, offsets = expand_counts(logits_end - logits_from)
        self._positions = logits_from[self._slice_indices] + offsets
        self.rows = (np.cumsum(end - start) - end)[self._slice_indices] + self._positions
        self._slot = self.slot_of_slice[self._slice_indices]
        # How many drafted tokens come before it. It is negative for a token that is only scored.
        self._drafted = self._positions - sample_from[self._slice_indices]
        is_in_reply = self._positions + 1 >= prompt_lengths[self._slice_indices]
        prompt_tops, reply_tops = slots.tops[self._slot].T
        self.tops = np.where(is_in_reply, reply_tops, prompt_tops)

        self.table = slots.jobs[self._slot]
        self.table[:, fields.UNIFORM.value] = uniform(slots.keys[self._slot], self._positions + 1)
        chances = uniform(slots.keys[self._slot], -1 - self._positions)
        without_xtc = chances >= self.table[:, fields.XTC_PROBABILITY.value]
        self.table[without_xtc, fields.XTC_THRESHOLD.value] = 1
        self.table[:, fields.TOP.value] = self.tops
        probes = self.table[:, fields.PROBES.value].astype(np.int64)
        sizes = np.where(self.tops < 0, 1, _HEAD + 2 * self.tops + probes)
        self._result_starts = np.cumsum(sizes) - sizes
        self.result_size = int(sizes.sum())
        self.table[:, fields.RESULT.value] = self._result_starts

        # Never empty, since kernels take its address.
        self._lists = [np.zeros(1, np.int32)]
        self._listed = 1
        self._describe_scored()
        for job in np.flatnonzero(slots.has_lists[self._slot] | (self._drafted > 0)).tolist():
            self._describe_lists(job)
        self.lists = np.concatenate(self._lists)

    def biases(self, chunk: slice) -> NDArray[np.float64]:
        """Return a chunk's biases, as pairs of a place among its logits and a bias."""
        entries = [np.zeros((0, 2))]
        if not self._slots.biases:
            return entries[0]
        columns = (self._slice_indices, self._slot, self._positions, self._drafted)
        for row, (index, slot, position, drafted) in enumerate(
            np.stack(columns, 1)[chunk].tolist()
        ):
            if drafted < 0 or slot not in self._slots.biases:
                continue
            slice_ = self._step[index]
            with_bans, without_bans = self._slots.biases[slot]
            may_stop = position + 1 >= slice_.prompt_length + slice_.context.params.min_tokens
            biases = without_bans if may_stop else with_bans
            entries.append(biases + np.array([row * self._vocabulary, 0]))
        return np.concatenate(entries)

    def dry_biases(self, chunk: slice) -> NDArray[np.float64]:
        """Return a chunk's DRY penalties, in the same form."""
        entries = [np.zeros((0, 2))]
        has_dry = self._slots.has_dry[self._slot[chunk]] & (self._drafted[chunk] >= 0)
        for row in np.flatnonzero(has_dry).tolist():
            slice_ = self._step[self._slice_indices[chunk][row]]
            length = int(self._positions[chunk][row]) + 1
            tokens, values = slice_.context.dry.biases(slice_.tokens, length)
            places = tokens.astype(np.float64) + row * self._vocabulary
            entries.append(np.stack([places, values], 1))
        return np.concatenate(entries)

    def tokens(self, results: NDArray[np.float32]) -> list[list[Token]]:
        """Read the kernels' results back, as each slice's tokens."""
        ids = results[self._result_starts].astype(np.int64)
        tokens = list(map(Token, ids.tolist()))
        for job in np.flatnonzero((self.tops >= 0) & (ids >= 0)).tolist():
            tokens[job] = self._scored_token(job, results[self._result_starts[job] :])
        return by_slice(self._step, tokens)

    def _scored_token(self, job: int, result: NDArray[np.float32]) -> Token:
        top = int(self.tops[job])
        probe_ids = self._step[self._slice_indices[job]].context.probe_ids
        token, rank, logprob, *tail = result[: _HEAD + 2 * top + len(probe_ids)].tolist()
        best = zip(map(int, tail[:top]), tail[top : 2 * top], strict=True)
        probed = zip(probe_ids, tail[2 * top :], strict=True)
        return Token(int(token), logprob, int(rank), tuple(best), tuple(probed))

    def _describe_scored(self) -> None:
        is_scored = self._drafted < 0
        indices = self._slice_indices[is_scored].tolist()
        positions = self._positions[is_scored].tolist()
        known = [
            self._step[index].tokens[position + 1]
            for index, position in zip(indices, positions, strict=True)
        ]
        self.table[is_scored, fields.KNOWN_TOKEN.value] = known
        self.table[is_scored, fields.TOP_K.value] = 1
        self.table[is_scored, fields.PENALISES.value] = 0
        self.table[is_scored, fields.FILTERS_EARLY.value] = 0
        self.table[is_scored, fields.PROCESSES_LOGPROBS.value] = 0

    def _describe_lists(self, job: int) -> None:
        slice_ = self._step[self._slice_indices[job]]
        context = slice_.context
        drafted = self._drafted[job]
        record = self.table[job]
        record[fields.FIRST_PROBE.value] = self._add_list(context.probe_ids)
        if drafted > 0:
            counted = slice_.sample_from + 1
            draft = slice_.tokens[counted : counted + drafted]
            window = context.params.penalty_window
            first = window_start(counted, window)
            expired = slice_.tokens[first : window_start(counted + drafted, window)]
            record[fields.FIRST_DRAFTED.value] = self._add_list(draft + expired)
            record[fields.DRAFTED.value] = drafted
            record[fields.EXPIRED.value] = len(expired)
        allowed = None
        if drafted >= 0 and context.allowed_tokens:
            allowed = context.allowed_tokens(int(drafted))
        if allowed is not None:
            words = allowed.ravel()[: ceil_div(self._vocabulary, 32)]
            record[fields.MASK.value] = self._add_list(words)

    def _add_list(self, values: object) -> int:
        """Append values to `lists`, and return where they start."""
        start = self._listed
        self._lists.append(np.array(values, np.int32))
        self._listed += len(self._lists[-1])
        return start
