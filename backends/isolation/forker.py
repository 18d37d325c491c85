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
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from backends.contract.errors import RequestError, UnavailableError

ANSWER, REFUSAL = b"A", b"R"
_POLL_SECONDS = 0.05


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
        self._closed = False

    def fork(self) -> Child:
        """The first call starts the template, which takes a moment."""
        try:
            with self._lock:
                if self._closed:
                    raise UnavailableError("the engine has stopped")
                if self._template is None or self._template.process.poll() is not None:
                    self._close_template()
                    self._template = _Template(self._module, self._setup(), self._memory_bytes)
                template = self._template
            return template.fork()
        except (EOFError, OSError) as error:
            raise UnavailableError(f"cannot start a process: {error!r}") from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._close_template()

    def _close_template(self) -> None:
        if self._template:
            self._template.close()
            self._template = None


class _Template:
    def __init__(self, module: str, setup: Any, memory_bytes: int) -> None:
        self._lock = threading.Lock()
        self._connection, theirs = Pipe()
        # Threads do not survive a fork, so no library may start any.
        single = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "backends.isolation.template", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | single | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._connection.send((module, setup, memory_bytes))

    def fork(self) -> Child:
        ours, theirs = Pipe()
        with self._lock, theirs, socket.socket(fileno=os.dup(self._connection.fileno())) as link:
            self._connection.send(None)
            socket.send_fds(link, [b"F"], [theirs.fileno()])
            pid: int = self._connection.recv()
        if not pid:
            raise OSError("the system has no room for one")
        return Child(ours, lambda: self._end(pid))

    def _end(self, pid: int) -> int | None:
        """The template kills, because it alone knows that the id is still its child's."""
        with self._lock, contextlib.suppress(EOFError, OSError):
            self._connection.send(pid)
            status: int = self._connection.recv()
            return status
        return None

    def close(self) -> None:
        with self._lock:
            self._connection.close()
        self.process.wait()


class Child:
    """For one thread at a time."""

    def __init__(self, connection: Connection, end: Callable[[], int | None]) -> None:
        self._connection, self._end = connection, end
        self._status: int | None = None

    @property
    def is_alive(self) -> bool:
        return not self._connection.closed

    def ask(
        self, question: Any, cpu_seconds: float, check_wanted: Callable[[], None] | None = None
    ) -> bytes:
        """The limit is on processor time, so other clients' work cannot make it run out.
        `check_wanted` raises to give up, which ends the child."""
        try:
            self._connection.send_bytes(pickle.dumps((cpu_seconds, question)))
            while check_wanted and not self._connection.poll(_POLL_SECONDS):
                check_wanted()
            # Never a pickle: the child's memory has met a client's input.
            reply = self._connection.recv_bytes()
        except (EOFError, OSError):
            self.close()
            raise ChildEndedError(self._status) from None
        except BaseException:
            self.close()
            raise
        if reply.startswith(REFUSAL):
            message, param = json.loads(reply[1:])
            raise RequestError(message, param=param)
        return reply[1:]

    def close(self) -> None:
        if self.is_alive:
            self._status = self._end()
            self._connection.close()
