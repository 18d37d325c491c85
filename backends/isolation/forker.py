"""Processes for native code that reads what a client sent, and may crash or never end.

A small process, the zygote, loads what the work needs and forks a child for each job. The server
never forks: it has threads, and gigabytes of page tables.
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

# The first byte of a child's reply.
ANSWER = b"A"
REFUSAL = b"R"
_POLL_SECONDS = 0.05
_BROKEN = (EOFError, OSError, psutil.Error)


class ChildEndedError(RequestError):
    """A client's input has crashed the child, or used up its processor time."""

    def __init__(self, status: int | None) -> None:
        super().__init__("it is too large or too deeply nested to be read")
        self.out_of_time = status == -signal.SIGPROF


class Forker:
    """Forks children that answer questions under limits on time and memory.

    `module.prepare(setup())` runs once, in the zygote. It returns the function with which a child
    answers a question with bytes. Each child may take `memory_bytes` more than it starts with.
    """

    def __init__(self, module: str, setup: Callable[[], Any], memory_bytes: int) -> None:
        self._module = module
        self._setup = setup
        self._memory_bytes = memory_bytes
        self._lock = threading.Lock()
        self._zygote: _Zygote | None = None
        self._watchdog: Watchdog | None = None
        self._closed = False

    def fork(self) -> Child:
        """Return a new child. The first one takes a moment, since the zygote must start."""
        try:
            try:
                return self._working_zygote().fork()
            except _BROKEN:
                # The zygote may have been lost since it was checked.
                return self._working_zygote().fork()
        except _BROKEN as error:
            raise UnavailableError(f"cannot start a process: {error!r}") from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._close_zygote()
            if self._watchdog:
                self._watchdog.close()

    def _working_zygote(self) -> _Zygote:
        with self._lock:
            if self._closed:
                raise UnavailableError("the engine has stopped")
            if self._watchdog is None:
                self._watchdog = Watchdog()
            if self._zygote is None or not self._zygote.is_alive:
                self._close_zygote()
                preparation = (self._module, self._setup(), self._memory_bytes)
                self._zygote = _Zygote(preparation, self._watchdog)
            return self._zygote

    def _close_zygote(self) -> None:
        if self._zygote:
            self._zygote.close()
            self._zygote = None


class _Zygote:
    """The server's end of the connection to a zygote."""

    def __init__(self, preparation: tuple[str, Any, int], watchdog: Watchdog) -> None:
        self._lock = threading.Lock()
        self._watchdog = watchdog
        self._connection, theirs = Pipe()
        self._is_broken = False
        # Threads do not survive a fork, so no library may start any.
        single_threaded = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", "backends.isolation.zygote", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | single_threaded | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        with self._talking():
            self._connection.send(preparation)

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
            # Closing alone would go unnoticed while a fork of this process has a copy.
            link = socket.socket(fileno=os.dup(self._connection.fileno()))
            with link, contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            self._connection.close()
            self._process.wait()

    def _end(self, child: psutil.Process) -> int | None:
        """End a child and return its exit status, which only a living zygote can tell."""
        if self.is_alive:
            with contextlib.suppress(EOFError, OSError), self._talking():
                self._connection.send(child.pid)
                status: int = self._connection.recv()
                return status
        kill(child)
        return None

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """Hold the connection for one exchange, under the watchdog."""
        with self._lock, self._watchdog.watching(self._process):
            try:
                yield
            except (EOFError, OSError):
                self._is_broken = True
                raise


class Child:
    """A forked process that answers questions. Only one thread may use it at a time."""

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
        self,
        question: Any,
        cpu_seconds: float,
        raise_if_cancelled: Callable[[], None] | None = None,
    ) -> bytes:
        """Send a question, and wait for the answer.

        The limit is on processor time, so other clients' work cannot make it run out.
        `raise_if_cancelled` raises to give up, which ends the child.
        """
        try:
            with self._watchdog.watching(self._process):
                self._connection.send_bytes(pickle.dumps((cpu_seconds, question)))
                while raise_if_cancelled and not self._connection.poll(_POLL_SECONDS):
                    raise_if_cancelled()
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
