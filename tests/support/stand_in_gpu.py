"""An H100 as far as Python and the compiler can tell. Kernels are compiled, and never run."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from backends.cuda.gpu import InterpretedGpu


class StandInGpu(InterpretedGpu):
    """On the device `meta`, tensors take no memory."""

    dtypes = ("bfloat16", "float16", "float32")

    def __init__(self, device="meta", shared_bytes=227 << 10):
        super().__init__()
        self.device, self.programs = torch.device(device), 4 * 132
        self.shared_bytes = shared_bytes

    def upload(self, array):
        return torch.tensor(array, device=self.device)

    def download(self, values):
        return lambda: np.zeros(values.shape, np.float32)

    def memory(self):
        return 80 << 30, 80 << 30

    def profile(self, warm_up, work):
        warm_up()
        return 0


@contextlib.contextmanager
def launches_stubbed(on_launch=lambda binary, grid: None, architecture=90):
    target, run = GPUTarget("cuda", architecture, 32), JITFunction.run

    def compile_only(kernel, *arguments, warmup, grid, **options):
        on_launch(run(kernel, *arguments, warmup=True, grid=grid, **options), grid)

    stand_in = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    with (
        mock.patch.object(driver, "_active", stand_in),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield
