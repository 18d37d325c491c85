"""Finds out whether CUDA can be used, importing as little as it can."""

from __future__ import annotations

import ctypes
import os
import warnings
from importlib import metadata, util

from backends.contract.errors import one_line


def why_no_cuda(ranks: int = 1) -> str | None:
    """Return why CUDA cannot be used, or None if it can.

    Several `ranks` open their GPUs themselves, so none is opened here for them.
    """
    missing_triton = 'Triton is not installed: pip install ".[cuda]"'
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None if util.find_spec("triton") else missing_triton
    version = metadata.version("torch")
    if version.endswith("+cpu"):
        return f"torch {version} is built without CUDA"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        # Importing a torch that is built for CUDA would take seconds, and 500 MB.
        return "no NVIDIA driver is installed: libcuda.so.1 cannot be loaded"
    import torch

    # torch gives the driver's complaint as a warning.
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus or torch.version.cuda is None:
        return one_line(Exception(complaints[0].message)) if complaints else "torch finds no GPU"
    if not util.find_spec("triton"):
        return missing_triton
    if ranks > 1:
        return None
    from backends.cuda.gpu import Gpu

    try:
        Gpu(0)
    except Exception as error:
        return one_line(error)
    return None
