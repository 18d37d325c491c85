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

_NICENESS = 5
# A timer of zero is none.
_SHORTEST_TIMER = 1e-6


def _confine(memory_bytes: int) -> None:
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # What a crash prints may quote the client's text.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with contextlib.suppress(ValueError, OSError):  # Linux alone has these two.
        most = psutil.Process().memory_info().vms + memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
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
    """The child's id, or 0 if there can be none."""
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
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main() -> None:
    # These reach the whole process group, and are for the server to act on.
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)
    server, children = Connection(int(sys.argv[1])), set()
    with contextlib.suppress(EOFError, ConnectionError):
        module, setup, memory_bytes = server.recv()
        answer = import_module(module).prepare(setup)
        del setup
        gc.freeze()  # A collection in a child would copy every page that it looks at.
        while True:
            if (pid := server.recv()) is None:
                children.add(pid := _fork(server, answer, memory_bytes))
                server.send(pid)
            else:
                children.remove(pid)
                server.send(_end(pid))
    for pid in children - {0}:
        _end(pid)


if __name__ == "__main__":
    main()
