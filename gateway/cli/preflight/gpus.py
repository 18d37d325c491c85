"""The GPUs that the servers would use, as nvidia-smi sees them. Asking holds none of them."""

from __future__ import annotations

import os
import shutil
import subprocess
from dataclasses import dataclass

from backends.contract.errors import StartupError, one_line

# An idle GPU shows a few MiB; a process in another container shows only as memory.
IDLE_MIB = 256
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class GpuState:
    index: str
    uuid: str
    name: str
    driver: str
    used_mib: int
    pids: tuple[str, ...]

    @property
    def idle(self) -> bool:
        return not self.pids and self.used_mib <= IDLE_MIB

    def __str__(self) -> str:
        users = f", processes {', '.join(self.pids)}" if self.pids else ""
        return f"GPU {self.index} ({self.used_mib} MiB in use{users})"


def _query(what: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-{what}", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartupError(f"nvidia-smi failed: {one_line(error)}") from error
    if result.returncode:
        complaint = " ".join((result.stdout + result.stderr).split())
        raise StartupError(f"nvidia-smi failed: {complaint} (--device cpu leaves the GPUs alone)")
    lines = filter(str.strip, result.stdout.splitlines())
    return [[cell.strip() for cell in line.split(",")] for line in lines]


def visible_gpus() -> list[GpuState]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES chooses, in its order, or else all."""
    gpus = _all_gpus()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return gpus
    visible = []
    for name in map(str.strip, chosen.split(",")):
        if name:
            visible += [gpu for gpu in gpus if name == gpu.index or gpu.uuid.startswith(name)]
    return visible


def _all_gpus() -> list[GpuState]:
    if not shutil.which("nvidia-smi"):
        return []
    processes = _query("compute-apps=gpu_uuid,pid")
    rows = _query("gpu=index,uuid,driver_version,memory.used,name")
    gpus = []
    for index, uuid, driver, used, *name in rows:
        pids = tuple(pid for gpu_uuid, pid in processes if gpu_uuid == uuid)
        # Devices that share the host's memory report none of their own.
        used_mib = int(used) if used.isdigit() else 0
        gpus.append(GpuState(index, uuid, ", ".join(name), driver, used_mib, pids))
    return gpus
