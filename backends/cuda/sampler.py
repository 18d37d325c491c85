"""Describes a step's rows of logits to the sampling kernels, and reads all results back at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from triton import cdiv

from backends.cuda.gpu import Gpu
from backends.cuda.kernels import sampling
from backends.cuda.kernels.launch import launch
from backends.runtime.jobs import Job
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Token

_TILE, _LONG_TILE = 1024, 4096
_HEAD = int(sampling.RESULT_HEAD.value)
_LOW_64_BITS = 2**64 - 1


def _result_size(job: Job) -> int:
    top = job.top
    return 1 if top is None else _HEAD + 2 * top + len(job.piece.context.probe_ids)


def uniform(key: int, position: int) -> float:
    """SplitMix64's output number `position` for this key, in [0, 1), as on a CPU."""
    state = (key + position * 0x9E3779B97F4A7C15) & _LOW_64_BITS
    state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _LOW_64_BITS
    state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _LOW_64_BITS
    return ((state ^ state >> 31) >> 11) * 2.0**-53


def _edits(index: int, job: Job) -> NDArray[np.float64] | None:
    piece, length = job.piece, job.position + 1
    context: SequenceContext = piece.context
    params, bias = context.params, dict(context.params.logit_bias)
    if length < piece.prompt_length + params.min_tokens:
        bias |= dict.fromkeys(context.stop_ids, -math.inf)
    repeats = params.repetition_penalty not in (None, 1)
    penalises = repeats or params.frequency_penalty or params.presence_penalty
    if not (penalises or bias):
        return None
    history = np.array(piece.tokens[: length if penalises else 0], np.int64)
    biased = np.array(list(bias), np.int64)
    tokens, places = np.unique(np.concatenate([history, biased]), return_inverse=True)
    seen, edits = places[: len(history)], np.zeros((len(tokens), sampling.EDIT_FIELDS.value))
    edits[:, 0], edits[:, 1], edits[:, 2] = index, tokens, -1
    edits[seen, 2] = np.bincount(seen[piece.prompt_length :], minlength=len(tokens))[seen]
    edits[places[len(history) :], 3] = list(bias.values())
    return edits


@dataclass
class _Tables:
    """What the kernels read about one chunk of jobs."""

    vocabulary: int
    jobs: list[tuple[float, ...]] = field(default_factory=list)
    edits: list[NDArray[np.float64]] = field(default_factory=list)
    masks: list[NDArray[np.int32]] = field(default_factory=list)
    probes: list[int] = field(default_factory=list)
    most_top_k: int = 1
    most_top: int = -1

    def add(self, job: Job, result: int) -> None:
        piece, top = job.piece, -1 if job.top is None else job.top
        context: SequenceContext = piece.context
        params, top_k, mask = context.params, 1, -1
        if job.sampled:
            top_k = context.top_k(self.vocabulary) if context.inverse_temperature else 1
            if (edits := _edits(len(self.jobs), job)) is not None:
                self.edits.append(edits)
            if context.allowed_tokens and (allowed := context.allowed_tokens()) is not None:
                mask = len(self.masks)
                self.masks.append(allowed.ravel()[: cdiv(self.vocabulary, 32)].copy())
        self.most_top_k, self.most_top = max(self.most_top_k, top_k), max(self.most_top, top)
        known = -1 if job.sampled else piece.tokens[job.position + 1]
        noise = known, uniform(context.key, job.position + 1)
        truncation = context.inverse_temperature, top_k, context.top_p, params.min_p or 0
        penalties = params.frequency_penalty or 0, params.presence_penalty or 0
        places = mask, top, len(self.probes), len(context.probe_ids), result
        self.jobs.append((*noise, *truncation, params.repetition_penalty or 1, *penalties, *places))
        self.probes += context.probe_ids


class Sampler:
    def __init__(self, gpu: Gpu, vocabulary: int, chunk_size: int) -> None:
        self._gpu, self._vocabulary, self._chunk_size = gpu, vocabulary, chunk_size

    def run(
        self, jobs: list[Job], logits_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[Token]:
        """`logits_of` takes row numbers. Reading the results is the step's only wait."""
        if not jobs:
            self._gpu.synchronize()
            return []
        offsets = [0, *np.cumsum([_result_size(job) for job in jobs]).tolist()]
        results = torch.empty(offsets[-1], dtype=torch.float32, device=self._gpu.device)
        for first in range(0, len(jobs), self._chunk_size):
            chunk, tables = jobs[first : first + self._chunk_size], _Tables(self._vocabulary)
            logits = logits_of(self._gpu.upload(np.array([job.row for job in chunk])))
            for index, job in enumerate(chunk, first):
                tables.add(job, offsets[index])
            self._launch(logits, tables, results)
        values = results.tolist()
        return [_token(job, values[offsets[i] : offsets[i + 1]]) for i, job in enumerate(jobs)]

    def _launch(self, logits: torch.Tensor, tables: _Tables, results: torch.Tensor) -> None:
        upload, count, vocabulary = self._gpu.upload, len(logits), self._vocabulary
        jobs = upload(np.array(tables.jobs, np.float64))
        keys, grid = torch.empty_like(logits, dtype=torch.int64), (count, cdiv(vocabulary, _TILE))
        long_rows = {"vocabulary": vocabulary, "tile": _LONG_TILE, "num_warps": 16}
        masks = upload(np.stack(tables.masks) if tables.masks else np.zeros(1, np.int32))
        launch(sampling.make_keys, *grid)(logits, jobs, masks, keys, vocabulary, _TILE)
        if tables.edits:
            edits = upload(np.concatenate(tables.edits))
            launch(sampling.edit_keys, cdiv(len(edits), _TILE))(
                logits, jobs, masks, edits, keys, len(edits), vocabulary, _TILE
            )
        best, scratch = _largest(keys, tables.most_top_k), torch.empty_like(logits)
        launch(sampling.draw, count)(keys, best, jobs, scratch, results, best.shape[1], **long_rows)
        if tables.most_top >= 0:
            launch(sampling.make_keys, *grid)(logits, jobs, None, keys, vocabulary, _TILE)
            best = _largest(keys, tables.most_top)
            probes = upload(np.array(tables.probes or [0], np.int32))
            launch(sampling.score, count)(
                logits, best, jobs, probes, results, best.shape[1], **long_rows
            )


def _largest(keys: torch.Tensor, count: int) -> torch.Tensor:
    return keys.amax(1, keepdim=True) if count <= 1 else keys.topk(count).values


def _token(job: Job, result: list[float]) -> Token:
    token, top = int(result[0]), job.top
    if top is None or token < 0:
        return Token(token)
    tail = result[_HEAD:]
    best = zip(map(int, tail[:top]), tail[top : 2 * top], strict=True)
    probed = zip(job.piece.context.probe_ids, tail[2 * top :], strict=True)
    return Token(token, result[2], int(result[1]), tuple(best), tuple(probed))
