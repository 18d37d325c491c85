"""Ends the step of a model that gives one vector for each prompt."""

from __future__ import annotations

import numpy as np
import torch
from triton import cdiv

from backends.cuda.gpu import Gpu
from backends.cuda.kernels import rowwise
from backends.cuda.kernels.launch import launch
from backends.cuda.sampler import Head, Pending
from backends.models.ops import PoolingMode
from backends.runtime.pooling import pooled_results, pooled_rows
from scheduler.step import Slice

_TILE = 32


def launch_pooling(
    gpu: Gpu, head: Head, modes: tuple[PoolingMode, ...], step: list[Slice], hidden: torch.Tensor
) -> Pending:
    """Launch the pooling and the head for the prompts that end in this step."""
    records = pooled_rows(step, modes)
    width = hidden.shape[1]
    pooled = hidden.new_empty(len(records) // len(modes), len(modes) * width)
    if records:
        launch(rowwise.pool, len(records), cdiv(width, _TILE))(
            hidden,
            gpu.upload(np.array(records, np.float32)),
            pooled,
            hidden.stride(0),
            width,
            _TILE,
        )
        pooled = head(pooled)
    downloaded = gpu.download(pooled)
    return lambda: pooled_results(step, modes, downloaded())
