"""Processes for native code that reads what a client sent, and may crash or never end.

A small template process loads what the work needs, and forks a child for each piece of work. The
server never forks: it has threads, and gigabytes of page tables.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from backends.contract.errors import RequestError, UnavailableError
from backends.isolation.watchdog import Watchdog, can_answer, kill

ANSWER, REFUSAL = b"A", b"R"
_POLL_SECONDS = 0.05
_BROKEN = (EOFError, OSError, psutil.Error)


class ChildEndedError(RequestError):
    """What the client sent has ended the child."""

    def __init__(self, status: int | None) -> None:
        super().__init__("it is too large or too deeply nested to be read")
        self.out_of_time = status == -signal.SIGPROF


class Forker:
    """`module.prepare(setup())` runs once, in the template. It returns the function that answers a
    child's questions with bytes. Each child may take `memory_bytes` more than it starts with."""

    def __init__(self, module: str, setup: Callable[[], Any], memory_bytes: int) -> None:
        self._module, self._setup, self._memory_bytes = module, setup, memory_bytes
        self._lock = threading.Lock()
        self._template: _Template | None = None
        self._watchdog: Watchdog | None = None
        self._closed = False

    def fork(self) -> Child:
        """The first call starts the template, which takes a moment."""
        try:
            try:
                return self._working_template().fork()
            except _BROKEN:
                # The template may have been lost since it was checked.
                return self._working_template().fork()
        except _BROKEN as error:
            raise UnavailableError(f"cannot start a process: {error!r}") from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._close_template()
            if self._watchdog:
                self._watchdog.close()

    def _working_template(self) -> _Template:
        with self._lock:
            if self._closed:
                raise UnavailableError("the engine has stopped")
            if self._watchdog is None:
                self._watchdog = Watchdog()
            if self._template is None or not self._template.is_alive:
                self._close_template()
                job = (self._module, self._setup(), self._memory_bytes)
                self._template = _Template(job, self._watchdog)
            return self._template

    def _close_template(self) -> None:
        if self._template:
            self._template.close()
            self._template = None


class _Template:
    def __init__(self, job: tuple[str, Any, int], watchdog: Watchdog) -> None:
        self._lock = threading.Lock()
        self._watchdog = watchdog
        self._connection, theirs = Pipe()
        self._is_broken = False
        # Threads do not survive a fork, so no library may start any.
        single = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", "backends.isolation.template", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | single | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        with self._talking():
            self._connection.send(job)

    @property
    def is_alive(self) -> bool:
        return not self._is_broken and can_answer(self._process)

    def fork(self) -> Child:
        ours, theirs = Pipe()
        with self._talking(), theirs:
            self._connection.send(None)
            with socket.socket(fileno=os.dup(self._connection.fileno())) as link:
                socket.send_fds(link, [b"F"], [theirs.fileno()])
            pid: int = self._connection.recv()
        if not pid:
            raise OSError("the system has no room for one")
        process = psutil.Process(pid)
        return Child(ours, process, self._watchdog, lambda: self._end(process))

    def close(self) -> None:
        if not self.is_alive:
            kill(self._process)
        with self._talking():
            self._connection.close()
            self._process.wait()

    def _end(self, child: psutil.Process) -> int | None:
        """End a child and return its exit status, which only a living template can tell."""
        if self.is_alive:
            with contextlib.suppress(EOFError, OSError), self._talking():
                self._connection.send(child.pid)
                status: int = self._connection.recv()
                return status
        kill(child)
        return None

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        with self._lock, self._watchdog.watching(self._process):
            try:
                yield
            except (EOFError, OSError):
                self._is_broken = True
                raise


class Child:
    """For one thread at a time."""

    def __init__(
        self,
        connection: Connection,
        process: psutil.Process,
        watchdog: Watchdog,
        end: Callable[[], int | None],
    ) -> None:
        self._connection = connection
        self._process = process
        self._watchdog = watchdog
        self._end = end
        self._status: int | None = None

    @property
    def is_alive(self) -> bool:
        return not self._connection.closed and can_answer(self._process)

    def ask(
        self, question: Any, cpu_seconds: float, check_wanted: Callable[[], None] | None = None
    ) -> bytes:
        """The limit is on processor time, so other clients' work cannot make it run out.
        `check_wanted` raises to give up, which ends the child."""
        try:
            with self._watchdog.watching(self._process):
                self._connection.send_bytes(pickle.dumps((cpu_seconds, question)))
                while check_wanted and not self._connection.poll(_POLL_SECONDS):
                    check_wanted()
                # Never a pickle: the child's memory has met a client's input.
                reply = self._connection.recv_bytes()
        except (EOFError, OSError):
            self.close()
            # No input makes a child kill itself, so that is not the client's fault.
            if self._status in (None, -signal.SIGKILL):
                raise UnavailableError("a worker process was killed; ask again") from None
            raise ChildEndedError(self._status) from None
        except BaseException:
            self.close()
            raise
        if reply.startswith(REFUSAL):
            message, param = json.loads(reply[1:])
            raise RequestError(message, param=param)
        return reply[1:]

    def close(self) -> None:
        if not self._connection.closed:
            self._status = self._end()
            self._connection.close()
