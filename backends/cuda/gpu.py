"""One CUDA device, or Triton's interpreter in its place: the only file that knows which."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.runtime.machine import available_memory

OLDEST_CAPABILITY = (8, 0)


class Gpu:
    """A CUDA device, with all that the runner asks of one."""

    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    exact = True

    def __init__(self, index: int) -> None:
        count = torch.cuda.device_count()
        if index >= count:
            raise StartupError(f"each rank needs a GPU of its own, and torch finds only {count}")
        self.device = torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)
        major, minor = torch.cuda.get_device_capability(index)
        if (major, minor) < OLDEST_CAPABILITY:
            raise StartupError(f"{self.name} has compute capability {major}.{minor}, below 8.0")
        self.architecture = f"sm{major}{minor}"
        card = torch.cuda.get_device_properties(index)
        # For a kernel that works through a list: more than run at once, so that none idles.
        self.programs = 4 * card.multi_processor_count
        self.shared_bytes: int = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
        # Makes the context, so that a device that is busy or broken fails here.
        torch.cuda.mem_get_info(index)
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Make it the calling thread's current device, on which Triton launches."""
        return torch.cuda.device(self.device)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """Queue a copy to the device, without waiting for earlier work."""
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def download(self, values: torch.Tensor) -> Callable[[], NDArray[Any]]:
        """Queue a copy to the host, and return a function that waits for it and no later work."""
        host = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        host.copy_(values, non_blocking=True)
        done = torch.cuda.current_stream(self.device).record_event()

        def wait() -> NDArray[Any]:
            done.synchronize()
            return host.numpy()

        return wait

    def memory(self) -> tuple[int, int]:
        """Return the free and the total bytes."""
        self.release()
        return torch.cuda.mem_get_info(self.device)

    def profile(self, warm_up: Callable[[], None], work: Callable[[], None]) -> int:
        """Return the most memory that `work` holds beyond what stays afterwards."""
        warm_up()
        self.release()
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        peak = torch.cuda.max_memory_reserved(self.device)
        self.release()
        return peak - torch.cuda.memory_reserved(self.device)

    def release(self) -> None:
        """Give the memory of dropped tensors back to the driver."""
        gc.collect()
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def capture(self, work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        """Record `work` as a CUDA graph, and return a function that replays it.

        Graphs share their memory, so a result lasts only until the next replay of any.
        """
        work()  # Kernels cannot be compiled or loaded during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay


class InterpretedGpu(Gpu):
    """With TRITON_INTERPRET=1, kernels run as NumPy code on CPU tensors."""

    # The interpreter multiplies the bits of bfloat16 values as if they were integers.
    dtypes = ("float32", "float16")
    # Its products go through BLAS, which sums a row differently in different places of a tile.
    exact = False

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.name = "Triton interpreter"
        self.architecture = "interpreter"
        self.programs = 8
        self.shared_bytes = 0

    def current(self) -> contextlib.AbstractContextManager[Any]:
        # Masked lanes may overflow or divide by zero, which a GPU does in silence.
        return np.errstate(all="ignore")

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.tensor(array)

    def download(self, values: torch.Tensor) -> Callable[[], NDArray[Any]]:
        return values.numpy

    def memory(self) -> tuple[int, int]:
        return (available_memory(),) * 2

    def profile(self, warm_up: Callable[[], None], work: Callable[[], None]) -> int:
        return 0

    def synchronize(self) -> None:
        pass

    def capture(self, work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        return work


def open_gpu(index: int = 0) -> Gpu:
    from triton import knobs

    return InterpretedGpu() if knobs.runtime.interpret else Gpu(index)
