"""Describes a step's rows of logits to the sampling kernels, and reads their results."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from backends.cuda.kernels import jobs as fields
from backends.cuda.seats import Seats, window_start
from backends.cuda.shares import Integers, each_of
from backends.runtime.jobs import by_slice
from scheduler.step import Slice, Token

_HEAD = int(fields.RESULT_HEAD.value)


def uniform(keys: NDArray[np.uint64], positions: Integers) -> NDArray[np.float64]:
    """SplitMix64's output number `position` for each key, in [0, 1), as on a CPU."""
    state = keys + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(((state ^ state >> 31) >> 11) * 2.0**-53)


class Jobs:
    """Python visits only the rows that are scored, drafted, masked, biased or probed."""

    def __init__(self, step: list[Slice], seats: Seats, vocabulary: int) -> None:
        self._step, self._seats, self._vocabulary = step, seats, vocabulary
        spans = [
            (each.start, each.end, each.logits_from, each.logits_end, each.sample_from)
            for each in step
        ]
        start, end, logits_from, logits_end, sample_from = np.array(spans, np.int64).T
        prompt_lengths = np.array([each.prompt_length for each in step])
        self.seat_of_slice = seats.of(step)
        self.certain_lengths = (sample_from + 1) * (
            logits_end > np.maximum(logits_from, sample_from)
        )
        self._pieces, index = each_of(logits_end - logits_from)
        self._positions = positions = logits_from[self._pieces] + index
        self.rows = (np.cumsum(end - start) - end)[self._pieces] + positions
        self._seat = seat = self.seat_of_slice[self._pieces]
        self._drafted = positions - sample_from[self._pieces]

        self.table = table = seats.jobs[seat]
        table[:, fields.UNIFORM.value] = uniform(seats.keys[seat], positions + 1)
        self.tops = seats.tops[seat, (positions + 1 >= prompt_lengths[self._pieces]).astype(int)]
        probes = table[:, fields.PROBES.value].astype(np.int64)
        sizes = np.where(self.tops < 0, 1, _HEAD + 2 * self.tops + probes)
        self._places, self.result_size = np.cumsum(sizes) - sizes, int(sizes.sum())
        table[:, fields.TOP.value], table[:, fields.RESULT.value] = self.tops, self._places
        self._lists, self._listed = [np.zeros(1, np.int32)], 1
        self._describe_scored()
        for job in np.flatnonzero(seats.has_lists[seat] | (self._drafted > 0)).tolist():
            self._describe_lists(job)
        self.lists = np.concatenate(self._lists)

    def biases(self, chunk: slice) -> NDArray[np.float64]:
        """[place among the chunk's logits, bias]."""
        found = [np.zeros((0, 2))]
        columns = self._pieces, self._seat, self._positions, self._drafted
        described = np.stack(columns, 1)[chunk].tolist() if self._seats.biases else ()
        for index, seat, position, drafted in described:
            piece, both = self._step[index], self._seats.biases.get(seat)
            is_late = position + 1 >= piece.prompt_length + piece.context.params.min_tokens
            found.append(both[is_late] if both and drafted >= 0 else found[0])
        entries = np.concatenate(found)
        rows = np.repeat(np.arange(len(described)), [len(each) for each in found[1:]])
        entries[:, 0] += rows * self._vocabulary
        return entries

    def tokens(self, results: NDArray[np.float32]) -> list[list[Token]]:
        ids = results[self._places].astype(np.int64)
        tokens = list(map(Token, ids.tolist()))
        for job in np.flatnonzero((self.tops >= 0) & (ids >= 0)).tolist():
            top, probes = int(self.tops[job]), self._step[self._pieces[job]].context.probe_ids
            token, rank, logprob, *tail = results[self._places[job] :][
                : _HEAD + 2 * top + len(probes)
            ].tolist()
            best = zip(map(int, tail[:top]), tail[top : 2 * top], strict=True)
            probed = zip(probes, tail[2 * top :], strict=True)
            tokens[job] = Token(int(token), logprob, int(rank), tuple(best), tuple(probed))
        return by_slice(self._step, tokens)

    def _describe_scored(self) -> None:
        scored, table = self._drafted < 0, self.table
        places = zip(self._pieces[scored].tolist(), self._positions[scored].tolist(), strict=True)
        table[scored, fields.KNOWN_TOKEN.value] = [self._step[i].tokens[at + 1] for i, at in places]
        table[scored, fields.TOP_K.value], table[scored, fields.PENALISES.value] = 1, 0

    def _describe_lists(self, job: int) -> None:
        piece, drafted, own = self._step[self._pieces[job]], self._drafted[job], self.table[job]
        context = piece.context
        own[fields.FIRST_PROBE.value] = self._list(context.probe_ids)
        if drafted > 0:
            draft = piece.tokens[piece.sample_from + 1 :][:drafted]
            window = context.params.penalty_window
            counted = piece.sample_from + 1
            first = window_start(counted, window)
            expired = piece.tokens[first : window_start(counted + drafted, window)]
            own[fields.FIRST_DRAFTED.value] = self._list(draft + expired)
            own[fields.DRAFTED.value] = drafted
            own[fields.EXPIRED.value] = len(expired)
        allowed = context.allowed_tokens() if drafted >= 0 and context.allowed_tokens else None
        if allowed is not None:
            own[fields.MASK.value] = self._list(allowed.ravel()[: -(-self._vocabulary // 32)])

    def _list(self, values: object) -> int:
        self._lists.append(np.array(values, np.int32))
        self._listed += len(self._lists[-1])
        return self._listed - len(self._lists[-1])
