"""Launches the kernels that turn a step's hidden states into tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from triton import cdiv, next_power_of_2

from backends.cuda.batch_slots import BatchSlots
from backends.cuda.gpu import Gpu
from backends.cuda.jobs import Jobs
from backends.cuda.kernels import filters, penalties, ranking, sampling
from backends.cuda.kernels import jobs as fields
from backends.cuda.kernels.launch import launch
from scheduler.step import Slice, SliceResult

# Waits for a step that has been launched, and gives each slice's result.
Pending: TypeAlias = Callable[[], Sequence[SliceResult]]
# From rows of hidden states to the decoder's result.
Head: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

_TILE = 1024
_LONG_TILE = 4096
_RUNS = 8
_RUN = int(ranking.RUN.value)


class _Chunk(NamedTuple):
    """The jobs whose logits are computed at once, with the whole step's lists and results."""

    on_host: NDArray[np.float64]
    table: torch.Tensor
    lists: torch.Tensor
    results: torch.Tensor


class Sampler:
    """Draws and scores tokens on the device, by the same rules as on a CPU."""

    def __init__(
        self, gpu: Gpu, head: Head, vocabulary: int, last_tokens: torch.Tensor, chunk_size: int
    ) -> None:
        self._gpu = gpu
        self._head = head
        self._vocabulary = vocabulary
        self._chunk_size = chunk_size
        self.slots = BatchSlots(gpu, vocabulary, last_tokens)

    def launch(self, step: list[Slice], hidden: torch.Tensor) -> Pending:
        """Launch the head and the sampling, for a chunk of rows at a time."""
        jobs = Jobs(step, self.slots, self._vocabulary)
        self.slots.count(step, jobs.slot_of_slice, jobs.certain_lengths)
        rows = self._gpu.upload(jobs.rows)
        table = self._gpu.upload(jobs.table)
        lists = self._gpu.upload(jobs.lists)
        results = hidden.new_empty(jobs.result_size)
        for first in range(0, len(jobs.rows), self._chunk_size):
            part = slice(first, first + self._chunk_size)
            chunk = _Chunk(jobs.table[part], table[part], lists, results)
            logits = self._head(hidden.index_select(0, rows[part])).contiguous()
            biases = [jobs.biases(part), jobs.dry_biases(part)]
            self._draw(self._adjusted(logits, chunk, biases), chunk, raw=logits)
            top = int(jobs.tops[part].max())
            if top >= 0:
                self._score(logits, chunk, top)
        downloaded = self._gpu.download(results)
        return lambda: jobs.tokens(downloaded())

    def _adjusted(
        self, logits: torch.Tensor, chunk: _Chunk, biases: list[NDArray[np.float64]]
    ) -> torch.Tensor:
        """Return the logits to draw from: the raw ones, or a copy with penalties and bans."""
        is_masked = chunk.on_host[:, fields.MASK.value] >= 0
        penalises = chunk.on_host[:, fields.PENALISES.value]
        filters_early = chunk.on_host[:, fields.FILTERS_EARLY.value].any()
        biases = [entries for entries in biases if len(entries)]
        if not (biases or is_masked.any() or penalises.any() or filters_early):
            return logits
        adjusted = torch.empty_like(logits)
        launch(penalties.adjust, len(logits), cdiv(self._vocabulary, _TILE))(
            logits, chunk.table, self.slots.counts, chunk.lists, adjusted, self._vocabulary, _TILE
        )
        for entries in biases:
            launch(penalties.add_biases, cdiv(len(entries), _TILE))(
                self._gpu.upload(entries), adjusted, len(entries), _TILE
            )
        if chunk.on_host[:, fields.FIRST_TIMESTAMP.value].any():
            launch(penalties.prefer_timestamps, len(logits))(
                adjusted, logits, chunk.table, self._vocabulary, _LONG_TILE, num_warps=16
            )
        if filters_early:
            self._filter_early(adjusted, chunk)
        return adjusted

    def _filter_early(self, logits: torch.Tensor, chunk: _Chunk) -> None:
        best = self._largest(logits, int(chunk.on_host[:, fields.EARLY_TOP_K.value].max()))
        launch(filters.filter_early, len(logits))(
            logits,
            best,
            chunk.table,
            ranked=best.shape[1],
            vocabulary=self._vocabulary,
            tile=_LONG_TILE,
            num_warps=16,
        )

    def _draw(self, logits: torch.Tensor, chunk: _Chunk, raw: torch.Tensor) -> None:
        """Draw each row's token. A row with processed logprobs leaves what to score in `raw`."""
        rows = len(logits)
        top_ks = chunk.on_host[:, fields.TOP_K.value]
        best = self._largest(logits, int(top_ks.max()))
        parts = cdiv(self._vocabulary, sampling.CHUNK.value)
        weights = torch.empty_like(logits)
        masses = logits.new_empty(rows, parts)
        sizes = {"ranked": best.shape[1], "vocabulary": self._vocabulary}
        parts_tile = next_power_of_2(parts)

        def weigh() -> None:
            launch(sampling.weigh, rows, parts)(logits, best, chunk.table, weights, masses, **sizes)

        is_random = top_ks != 1
        has_top_p = chunk.on_host[:, fields.TOP_P.value] < 1
        if (is_random & has_top_p).any():
            # The search sets each job's floor, and uses the weights up.
            weigh()
            launch(sampling.find_nucleus, rows)(
                weights,
                masses,
                best,
                chunk.table,
                **sizes,
                chunks=parts_tile,
                tile=_LONG_TILE,
                num_warps=16,
            )
        if is_random.any():
            weigh()
        launch(sampling.draw, rows)(
            weights,
            masses,
            best,
            chunk.table,
            chunk.results,
            self.slots.last_tokens,
            **sizes,
            chunks=parts_tile,
        )
        if chunk.on_host[:, fields.PROCESSES_LOGPROBS.value].any():
            launch(sampling.keep_drawable, rows)(
                logits, weights, best, chunk.table, raw, **sizes, tile=_LONG_TILE, num_warps=16
            )

    def _score(self, logits: torch.Tensor, chunk: _Chunk, top: int) -> None:
        best = self._largest(logits, top)
        launch(sampling.score, len(logits))(
            logits,
            best,
            chunk.table,
            chunk.lists,
            chunk.results,
            ranked=best.shape[1],
            vocabulary=self._vocabulary,
            tile=_LONG_TILE,
            num_warps=16,
        )

    def _largest(self, logits: torch.Tensor, count: int) -> torch.Tensor:
        """Return each row's `count` largest keys, in order. See `kernels.ranking`."""
        rows = len(logits)
        runs = cdiv(self._vocabulary, _RUN)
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
