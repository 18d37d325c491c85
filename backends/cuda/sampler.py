"""Launches the kernels that turn a step's hidden states into tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.gpu import Gpu
from backends.cuda.jobs import Jobs
from backends.cuda.kernels import jobs as fields
from backends.cuda.kernels import penalties, ranking, sampling
from backends.cuda.kernels.launch import launch
from backends.cuda.seats import Seats
from scheduler.step import Slice, SliceResult

# Waits for a step that has been launched, and gives each slice's tokens.
Pending: TypeAlias = Callable[[], Sequence[SliceResult]]
# From rows of hidden states to the decoder's result.
Head: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

_TILE, _LONG_TILE, _RUNS = 1024, 4096, 8
_RUN = int(ranking.RUN.value)


class Sampler:
    def __init__(
        self, gpu: Gpu, head: Head, vocabulary: int, last_tokens: torch.Tensor, chunk_size: int
    ) -> None:
        self._gpu, self._head, self._vocabulary = gpu, head, vocabulary
        self._chunk_size = chunk_size
        self.seats = Seats(gpu, vocabulary, last_tokens)

    def launch(self, step: list[Slice], hidden: torch.Tensor) -> Pending:
        jobs, upload = Jobs(step, self.seats, self._vocabulary), self._gpu.upload
        self.seats.count(step, jobs.seat_of_slice, jobs.certain_lengths)
        rows, table, lists = upload(jobs.rows), upload(jobs.table), upload(jobs.lists)
        results = hidden.new_empty(jobs.result_size)
        for first in range(0, len(jobs.rows), self._chunk_size):
            chunk = slice(first, first + self._chunk_size)
            logits = self._head(hidden.index_select(0, rows[chunk])).contiguous()
            self._draw(
                self._adjusted(logits, jobs, chunk, table, lists), jobs, chunk, table, results
            )
            if (top := int(jobs.tops[chunk].max())) >= 0:
                best = self._largest(logits, top)
                launch(sampling.score, len(logits))(
                    logits,
                    best,
                    table[chunk],
                    lists,
                    results,
                    best.shape[1],
                    self._vocabulary,
                    _LONG_TILE,
                    num_warps=16,
                )
        downloaded = self._gpu.download(results)
        return lambda: jobs.tokens(downloaded())

    def _adjusted(
        self,
        logits: torch.Tensor,
        jobs: Jobs,
        chunk: slice,
        table: torch.Tensor,
        lists: torch.Tensor,
    ) -> torch.Tensor:
        own, biases = jobs.table[chunk], jobs.biases(chunk)
        masks, penalises = own[:, fields.MASK.value] >= 0, own[:, fields.PENALISES.value]
        if not (len(biases) or masks.any() or penalises.any()):
            return logits
        adjusted = torch.empty_like(logits)
        launch(penalties.adjust, len(logits), cdiv(self._vocabulary, _TILE))(
            logits, table[chunk], self.seats.counts, lists, adjusted, self._vocabulary, _TILE
        )
        if len(biases):
            launch(penalties.add_biases, cdiv(len(biases), _TILE))(
                self._gpu.upload(biases), adjusted, len(biases), _TILE
            )
        return adjusted

    def _draw(
        self,
        logits: torch.Tensor,
        jobs: Jobs,
        chunk: slice,
        table: torch.Tensor,
        results: torch.Tensor,
    ) -> None:
        own, table, vocabulary = jobs.table[chunk], table[chunk], self._vocabulary
        top_ks, chunks = own[:, fields.TOP_K.value], cdiv(vocabulary, sampling.CHUNK.value)
        best, count = self._largest(logits, int(top_ks.max())), len(logits)
        weights, masses = torch.empty_like(logits), logits.new_empty(count, chunks)
        shape = best.shape[1], vocabulary, next_power_of_2(chunks)

        def weigh() -> None:
            launch(sampling.weigh, count, chunks)(logits, best, table, weights, masses, *shape[:2])

        if ((top_ks != 1) & (own[:, fields.TOP_P.value] < 1)).any():
            weigh()
            launch(sampling.find_nucleus, count)(
                weights, masses, best, table, *shape, _LONG_TILE, num_warps=16
            )
        if (top_ks != 1).any():
            weigh()
        launch(sampling.draw, count)(
            weights, masses, best, table, results, self.seats.last_tokens, *shape
        )

    def _largest(self, logits: torch.Tensor, count: int) -> torch.Tensor:
        """Each row's largest keys, in order."""
        rows, runs = len(logits), cdiv(self._vocabulary, _RUN)
        best = logits.new_empty((rows, runs), dtype=torch.int64)
        launch(ranking.best_of_runs, rows, cdiv(runs, _RUNS))(logits, best, self._vocabulary, _RUNS)
        if count <= 1:
            return best.amax(1, keepdim=True)
        taken = min(count, runs)
        keys = best.new_empty(rows, taken * _RUN)
        launch(ranking.keys_of_runs, rows, cdiv(taken, _RUNS))(
            logits, best.topk(taken, sorted=False).values, keys, taken, self._vocabulary, _RUNS
        )
        return keys.topk(count).values
