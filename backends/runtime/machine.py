"""The CPUs and memory that this process may really use, cgroup limits included."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")
_M_ARENA_MAX = -8


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Our cgroup's folder and its ancestors, in both versions; each may set a limit."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def usable_cpus(root: Path = _ROOT) -> int:
    """One for each physical core: a second thread on a core only competes for its vector units."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = {str(_words(root / topology.format(cpu)) or cpu) for cpu in os.sched_getaffinity(0)}
        count = len(cores)
    else:
        count = psutil.cpu_count(logical=False) or 1
    for folder in _cgroups("cpu", root):
        old = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or old:
            case [quota, period] if quota.isdigit():
                count = min(count, max(1, math.floor(int(quota) / int(period))))
    return count


def available_memory(root: Path = _ROOT) -> int:
    available = int(psutil.virtual_memory().available)
    for folder in _cgroups("memory", root):
        match _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                words = _words(folder / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                # File pages are left out: the kernel drops them before it enforces the limit.
                used = int(stat.get("anon") or stat.get("total_rss") or 0)
                available = min(available, max(0, int(limit) - used))
    return available


def untouched_bytes(memory: memoryview) -> int:
    """Those that take no room yet. All of them, if the system will not tell."""
    if not memory.nbytes:
        return 0
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    size = memory.nbytes + start % mmap.PAGESIZE
    pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    first = ctypes.c_void_p(start - start % mmap.PAGESIZE)
    ctypes.CDLL(None).mincore(first, ctypes.c_size_t(size), pages)
    return min(memory.nbytes, pages.raw.count(0) * mmap.PAGESIZE)


def share_one_heap() -> None:
    """Call before any thread starts. glibc gives each thread a heap of its own, and each would
    keep the memory of the largest prompt that it has tokenized."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    """Hand the scraps of loading back to the system; glibc keeps them otherwise."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
