"""Ends the step of a model that gives one vector for each prompt."""

from __future__ import annotations

import numpy as np
import torch
from triton import cdiv

from backends.cuda.gpu import Gpu
from backends.cuda.kernels import rowwise
from backends.cuda.kernels.launch import launch
from backends.cuda.sampler import Head, Pending
from backends.runtime.pooling import pooled_rows
from scheduler.step import Slice, Token

_TILE = 32


def launch_pooling(
    gpu: Gpu, head: Head, pooling: str, step: list[Slice], hidden: torch.Tensor
) -> Pending:
    finished, width = pooled_rows(step, pooling), hidden.shape[1]
    pooled = hidden.new_empty(len(finished), width)
    if finished:
        ranges = gpu.upload(np.array([rows for _, rows in finished], np.int32))
        launch(rowwise.average, len(finished), cdiv(width, _TILE))(
            hidden, ranges, pooled, hidden.stride(0), width, _TILE
        )
    downloaded = gpu.download(head(pooled) if finished else pooled)

    def wait() -> list[list[Token]]:
        for (context, _), result in zip(finished, downloaded(), strict=True):
            context.pooled = result.copy()
        return [[] for _ in step]

    return wait
