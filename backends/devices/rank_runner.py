"""Drives the ranks. The server is not one of them, so it can never hang in a collective."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, cast

from backends.contract.errors import StartupError, UnavailableError
from backends.contract.memory import GPU_MEMORY, ModelPart
from backends.devices.rank_messages import Assignment, Failure, StepPacker
from backends.models.decoder import Decoder
from backends.runtime.ledger import LEDGER
from backends.runtime.loaded import LoadedRunner
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from backends.runtime.sharding import shard
from scheduler.step import Slice, Token

_EXIT_SECONDS = 0.2


class RankError(UnavailableError):
    """A rank has failed. The others are then out of step, and are ended too."""


class RankRunner:
    """A runner that has every step computed by all tensor-parallel ranks."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._packer = StepPacker()
        self._failure: str | None = None

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def start(self, assignments: Sequence[Assignment]) -> list[Any]:
        """Start a process for each rank, and return their reports once all have loaded."""
        for _ in assignments:
            self._start_process()
        return self._ask([pickle.dumps(assignment) for assignment in assignments])

    def _start_process(self) -> None:
        ours, theirs = Pipe()
        self._connections.append(ours)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "backends.devices.rank_process", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._processes.append(process)

    def execute(self, step: list[Slice]) -> list[list[Token]]:
        if problem := self.problem():
            raise RankError(problem)
        message = pickle.dumps(self._packer.pack(step))
        replies = self._ask([message] * len(self._connections))
        # Only the first rank samples.
        tokens: list[list[Token]] = replies[0]
        return tokens

    def release(self, context: SequenceContext) -> None:
        self._packer.forget(context)

    def problem(self) -> str | None:
        for rank, process in enumerate(self._processes):
            status = process.poll()
            if status is not None:
                how = f"by signal {-status}" if status < 0 else f"with status {status}"
                return self._fail(f"tensor-parallel rank {rank} has ended {how}")
        return self._failure

    def close(self) -> None:
        LEDGER.release(self)
        self._fail("the tensor-parallel ranks have been stopped")
        for process in self._processes:
            process.communicate()
        for connection in self._connections:
            connection.close()
        self._processes = []
        self._connections = []

    def _fail(self, cause: str) -> str:
        self._failure = self._failure or cause
        for process in self._processes:
            process.kill()
        return self._failure

    def _ask(self, messages: list[bytes]) -> list[Any]:
        """Send each rank its message, and return their replies."""
        replies: dict[Connection, Any] = {}
        try:
            for connection, message in zip(self._connections, messages, strict=True):
                connection.send_bytes(message)
            waiting = list(self._connections)
            while waiting:
                # Whichever is first: a rank that fails leaves the others stuck in a collective.
                connection = cast(Connection, wait(waiting)[0])
                waiting.remove(connection)
                reply = connection.recv()
                if isinstance(reply, Failure):
                    raise self._blame(connection, reply.cause)
                replies[connection] = reply
        except (EOFError, OSError):
            raise self._blame(connection, "its connection closed") from None
        return [replies[connection] for connection in self._connections]

    def _blame(self, connection: Connection, cause: str) -> RankError:
        """End all ranks, and return the error that names the first cause."""
        # A rank that died is the cause of whatever its neighbours report.
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        rank = self._connections.index(connection)
        return RankError(self.problem() or self._fail(f"tensor-parallel rank {rank}: {cause}"))


class _RanksGpus:
    """The memory of the ranks' GPUs, which this process cannot see.

    It counts as full, so that every model that can be evicted from a GPU is.
    """

    name = GPU_MEMORY

    def free(self) -> int:
        return 0

    def capacity(self) -> int:
        return sys.maxsize


def plan_on_gpu_ranks(decoder: Decoder) -> list[ModelPart]:
    return [ModelPart("weights", sum(tensor.nbytes for tensor in decoder.tensors), _RanksGpus())]


def load_on_ranks(decoder: Decoder, options: LocalOptions, device: str) -> LoadedRunner:
    size = options.tensor_parallel_size
    # Refuses a model that cannot be split, before any process starts.
    shard(decoder, 0, size)
    weight_bytes = sum(tensor.nbytes for tensor in decoder.tensors)
    memory = LEDGER.free()
    runner = RankRunner()
    try:
        with tempfile.TemporaryDirectory(prefix="tidemill-ranks-") as folder:
            meeting = os.path.join(folder, "meeting")
            reports = runner.start(
                [Assignment(rank, device, meeting, options, memory) for rank in range(size)]
            )
    except BaseException as error:
        runner.close()
        if isinstance(error, RankError):
            raise StartupError(str(error)) from error
        raise
    first = LoadedRunner(runner=runner, problem=runner.problem, **reports[0])
    if device == "cpu":
        cache_bytes = size * first.details["kv_cache_bytes"]
        LEDGER.book(runner, weight_bytes + cache_bytes, lambda: cache_bytes)
    return replace(
        first,
        description=f"{size} ranks on {first.description}",
        details={**first.details, "rank_pids": runner.pids},
    )
