"""Our version, and those of the libraries that results depend on."""

from __future__ import annotations

import contextlib
import functools
import platform
from importlib import metadata

VERSION = "0.2.0"


@functools.cache
def versions() -> dict[str, str]:
    installed = {"tidemill": VERSION, "python": platform.python_version()}
    for name in ("torch", "transformers", "tokenizers", "numba", "llvmlite", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    return installed
