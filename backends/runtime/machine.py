"""The CPUs and memory that this process may really use, cgroup limits included."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from scheduler.arithmetic import ceil_div

_ROOT = Path("/")
_M_ARENA_MAX = -8


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Yield our cgroup's folder and its ancestors, since each may set a limit."""
    for line in _read_words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if not controllers:
            # Version 2 has one tree for all controllers.
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            yield mount / folder


def usable_cpus(root: Path = _ROOT) -> int:
    """Count the threads that are worth running: the physical cores, within any CPU quota."""
    count = _physical_cores(root)
    for folder in _cgroup_folders("cpu", root):
        version_2 = _read_words(folder / "cpu.max")
        version_1 = _read_words(folder / "cpu.cfs_quota_us")
        version_1 += _read_words(folder / "cpu.cfs_period_us")
        match version_2 or version_1:
            case [quota, period] if quota.isdigit():
                count = min(count, max(1, int(quota) // int(period)))
    return count


def _physical_cores(root: Path) -> int:
    # A second thread on a core only competes for its vector units.
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cores = set()
    for cpu in os.sched_getaffinity(0):
        path = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        siblings = _read_words(path) or [str(cpu)]
        cores.add(tuple(siblings))
    return len(cores)


def available_memory(root: Path = _ROOT) -> int:
    """Return the bytes that this process could still allocate."""
    available = int(psutil.virtual_memory().available)
    for folder in _cgroup_folders("memory", root):
        version_2 = _read_words(folder / "memory.max")
        version_1 = _read_words(folder / "memory.limit_in_bytes")
        match version_2 or version_1:
            case [limit] if limit.isdigit():
                words = _read_words(folder / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                # File pages are left out: the kernel drops them before it enforces the limit.
                used = int(stat.get("anon") or stat.get("total_rss") or 0)
                available = min(available, max(0, int(limit) - used))
    return available


def untouched_bytes(memory: memoryview) -> int:
    """Count the bytes of a buffer that are not resident yet: all, if the system will not tell."""
    if not memory.nbytes:
        return 0
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    into_page = start % mmap.PAGESIZE
    size = into_page + memory.nbytes
    # `mincore` writes a byte for each page, which is 0 unless that is resident.
    residency = ctypes.create_string_buffer(ceil_div(size, mmap.PAGESIZE))
    ctypes.CDLL(None).mincore(ctypes.c_void_p(start - into_page), ctypes.c_size_t(size), residency)
    return min(memory.nbytes, residency.raw.count(0) * mmap.PAGESIZE)


def share_one_heap() -> None:
    """Make all threads allocate from one heap. Call this before any thread starts.

    Otherwise each has its own in glibc, and keeps the memory of the largest prompt it tokenized.
    """
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    """Give freed memory back to the system, as after a load. glibc keeps it otherwise."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
