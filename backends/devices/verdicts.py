"""Decides whether `auto` may take a GPU, by a self-test whose verdict is remembered."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import platformdirs

log = logging.getLogger("tidemill.model")

_COMMAND = (sys.executable, "-P", "-m", "backends.devices.self_test")
_LONGEST_SECONDS = 600
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_CUDA_SOURCE = Path(__file__).parents[1] / "cuda"


def why_not_trusted() -> str | None:
    """Return why the GPU is not to be used, or None if it has passed the self-test."""
    path = platformdirs.user_cache_path("tidemill") / "gpu-verdicts" / _digest_of_setup()
    try:
        fault = json.loads(path.read_text())
    except (OSError, ValueError):
        try:
            fault = _run_self_test()
        except ChildProcessError as error:
            # Not remembered: installing a compiler or freeing the card may mend it.
            return f"the GPU's self-test could not run: {error}"
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(fault))
    if fault:
        return f"the GPU failed its self-test: {fault}. Delete {path} to test again"
    return None


def _run_self_test() -> str | None:
    """Return what the self-test finds wrong, if anything."""
    # In a process of its own, since a faulty kernel spoils a CUDA context for good.
    log.info("Testing the GPU, once for this card and these versions")
    try:
        ended = subprocess.run(
            _COMMAND, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LONGEST_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ChildProcessError(f"it took over {_LONGEST_SECONDS} seconds") from None
    if ended.returncode:
        last_line = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(last_line[:300] or f"it ended with status {ended.returncode}")
    fault: str | None = json.loads(ended.stdout.splitlines()[-1])
    return fault


def _digest_of_setup() -> str:
    """Hash the card, its driver, torch, Triton and our own CUDA code."""
    digest = hashlib.sha256(_card().encode())
    for package in ("torch", "triton"):
        digest.update(metadata.version(package).encode())
    for path in [_DRIVER_VERSION, *sorted(_CUDA_SOURCE.rglob("*.py"))]:
        with contextlib.suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _card() -> str:
    import torch

    return torch.cuda.get_device_name(0) if torch.cuda.is_available() else "interpreter"
