"""The process that `Forker` forks from. It ends, with its children, when its connection closes."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from backends.contract.errors import RequestError
from backends.isolation.forker import ANSWER, REFUSAL

_STDOUT = 1
_STDERR = 2
_NICENESS = 5
# A timer of zero is none.
_SHORTEST_TIMER = 1e-6


def _confine(memory_bytes: int) -> None:
    """Lower this process's priority, limit its memory and silence it."""
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # What a library or a crash prints may quote the client's text.
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, _STDOUT)
    os.dup2(null, _STDERR)
    with contextlib.suppress(ValueError, OSError):  # Linux alone has these two.
        address_space = psutil.Process().memory_info().vms + memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
        Path("/proc/self/oom_score_adj").write_text("1000")


def _answer_all(server: Connection, answer: Callable[[Any], bytes]) -> NoReturn:
    while True:
        cpu_seconds, question = server.recv()
        # The signal's default action ends the process, even in the middle of native code.
        signal.setitimer(signal.ITIMER_PROF, max(cpu_seconds, _SHORTEST_TIMER))
        try:
            reply = ANSWER + answer(question)
        except RequestError as error:
            message = str(error).encode(errors="replace").decode()
            reply = REFUSAL + json.dumps([message, error.param]).encode()
        signal.setitimer(signal.ITIMER_PROF, 0)
        server.send_bytes(reply)


def _fork(server: Connection, answer: Callable[[Any], bytes], memory_bytes: int) -> int:
    """Fork a child on the connection that the server sends. Return its id, or 0 on failure."""
    with socket.socket(fileno=os.dup(server.fileno())) as link:
        _, [descriptor], _, _ = socket.recv_fds(link, 1, 1)
    with Connection(descriptor) as own, contextlib.suppress(OSError):
        if pid := os.fork():
            return pid
        try:
            server.close()
            _confine(memory_bytes)
            _answer_all(own, answer)
        finally:
            os._exit(1)
    return 0


def _end(pid: int) -> int:
    """Kill a child, and return its exit status."""
    os.kill(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(status)


def main() -> None:
    # These reach the whole process group, and are for the server to act on.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    server = Connection(int(sys.argv[1]))
    children = set()
    with contextlib.suppress(EOFError, ConnectionError):
        module, setup, memory_bytes = server.recv()
        answer = import_module(module).prepare(setup)
        del setup
        gc.freeze()  # A collection in a child would copy every page that it looks at.
        while True:
            # None asks for a new child, and an id for that child's end.
            pid = server.recv()
            if pid is None:
                pid = _fork(server, answer, memory_bytes)
                children.add(pid)
                server.send(pid)
            else:
                children.remove(pid)
                server.send(_end(pid))
    for pid in children - {0}:
        _end(pid)


if __name__ == "__main__":
    main()
