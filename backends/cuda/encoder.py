"""Runs an encoder, such as a vision tower, on a GPU."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from backends.contract.errors import UnavailableError
from backends.contract.fingerprint import fingerprint_of
from backends.contract.memory import ModelPart
from backends.cuda.gpu import Gpu
from backends.cuda.loading import GpuShare, choose_dtype
from backends.cuda.merging import merge_products
from backends.cuda.ops import encoder_handlers
from backends.cuda.ops.launcher import Launcher, Rows
from backends.cuda.weights import device_bytes
from backends.models.encoder import Encoder, NamedRows
from backends.runtime.evaluation import evaluate_encoder
from backends.runtime.fusion import fuse
from backends.runtime.group import ALONE
from backends.runtime.loaded import weight_formats


def plan_encoder_on_cuda(name: str, encoder: Encoder, gpu: Gpu, asked_dtype: str) -> ModelPart:
    """Plan the weights. They lie beside the decoder's share of the GPU, not within it."""
    tensors = encoder.tensors
    dtype = getattr(torch, choose_dtype(gpu, asked_dtype, weight_formats(tensors)))
    with gpu.current():
        _, capacity = gpu.memory()
    size = sum(device_bytes(tensor, dtype) for tensor in tensors)
    return ModelPart(name, size, GpuShare(gpu, capacity))


def cuda_fingerprint(encoder: Encoder, gpu: Gpu, asked_dtype: str) -> str:
    formats = weight_formats(encoder.tensors)
    return fingerprint_of("cuda", f"{formats}-{choose_dtype(gpu, asked_dtype, formats)}")


class CudaEncoder:
    """Its launches go on the decoder's stream, so they queue between the decoder's steps."""

    def __init__(self, encoder: Encoder, gpu: Gpu, asked_dtype: str) -> None:
        dtype_name = choose_dtype(gpu, asked_dtype, weight_formats(encoder.tensors))
        self.fingerprint = cuda_fingerprint(encoder, gpu, asked_dtype)
        self._gpu = gpu
        self._encoder = merge_products(fuse(encoder, ALONE))
        with gpu.current():
            self._launcher = Launcher(self._encoder, gpu, getattr(torch, dtype_name))

    def run(self, inputs: NamedRows, raise_if_cancelled: Callable[[], None]) -> NamedRows:
        self._encoder.count_rows(inputs)
        raise_if_cancelled()
        with self._gpu.current():
            try:
                outputs = self._launch(inputs)
            except torch.OutOfMemoryError:
                raise UnavailableError("the GPU has no memory free to encode the image") from None
            return {name: np.array(self._gpu.download(rows)()) for name, rows in outputs.items()}

    def close(self) -> None:
        del self._launcher
        self._gpu.release()

    def _launch(self, inputs: NamedRows) -> dict[str, torch.Tensor]:
        given = {name: Rows(self._gpu.upload(np.array(rows))) for name, rows in inputs.items()}
        outputs = evaluate_encoder(self._encoder, encoder_handlers(self._launcher), given)
        return {name: rows.values for name, rows in outputs.items()}
