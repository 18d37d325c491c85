"""Kills a process that we wait for, once it has stopped working."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

log = logging.getLogger("tidemill.model")

CHECK_SECONDS = 1.0
# Counted, not timed: a pause of the whole machine must not look like a hang.
_IDLE_CHECKS = 10
_HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def can_answer(process: psutil.Process) -> bool:
    """Whether the process has neither ended nor been stopped."""
    try:
        return process.is_running() and process.status() not in _HALTED
    except psutil.Error:
        return False


def kill(process: psutil.Process) -> None:
    """Kill the process if it still exists. psutil notices an id that has been reused."""
    with contextlib.suppress(psutil.Error):
        process.kill()


@dataclass(eq=False)
class _Wait:
    process: psutil.Process
    cpu_seconds: float | None = None
    idle_checks: int = 0

    def check(self) -> None:
        times = self.process.cpu_times()
        cpu_seconds = times.user + times.system
        if cpu_seconds != self.cpu_seconds:
            self.cpu_seconds = cpu_seconds
            self.idle_checks = 0
            return
        self.idle_checks += 1
        if self.idle_checks == _IDLE_CHECKS:
            log.warning("Killing the process %d, which has stopped working", self.process.pid)
            kill(self.process)


class Watchdog:
    """Kills a watched process that uses no processor time for several seconds.

    A limit on processor time never ends a process that is stopped or deadlocked. Killing it also
    ends any read or write that blocks on it.
    """

    def __init__(self) -> None:
        self._waits: set[_Wait] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="tidemill-watchdog", daemon=True).start()

    @contextlib.contextmanager
    def watching(self, process: psutil.Process) -> Iterator[None]:
        wait = _Wait(process)
        self._waits.add(wait)
        try:
            yield
        finally:
            self._waits.remove(wait)

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(CHECK_SECONDS):
            for wait in self._waits.copy():
                with contextlib.suppress(psutil.Error):
                    wait.check()
