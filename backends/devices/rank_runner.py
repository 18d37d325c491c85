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
from typing import Any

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
    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._packer = StepPacker()
        self._failure: str | None = None

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def start(self, assignments: Sequence[Assignment]) -> list[Any]:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        for _ in assignments:
            ours, theirs = Pipe()
            self._connections.append(ours)
            with theirs:
                command = [
                    sys.executable,
                    "-P",
                    "-m",
                    "backends.devices.rank_process",
                    str(theirs.fileno()),
                ]
                self._processes.append(
                    subprocess.Popen(
                        command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=environment
                    )
                )
        return self._ask([pickle.dumps(each) for each in assignments])

    def execute(self, step: list[Slice]) -> list[list[Token]]:
        if problem := self.problem():
            raise RankError(problem)
        message = pickle.dumps(self._packer.pack(step))
        tokens: list[list[Token]] = self._ask([message] * len(self._connections))[0]
        return tokens

    def release(self, context: SequenceContext) -> None:
        self._packer.forget(context)

    def problem(self) -> str | None:
        for rank, process in enumerate(self._processes):
            if (status := process.poll()) is not None:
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
        self._processes, self._connections = [], []

    def _fail(self, cause: str) -> str:
        self._failure = self._failure or cause
        for process in self._processes:
            process.kill()
        return self._failure

    def _ask(self, messages: list[bytes]) -> list[Any]:
        replies: dict[Connection, Any] = {}
        try:
            for connection, message in zip(self._connections, messages, strict=True):
                connection.send_bytes(message)
            while waiting := [each for each in self._connections if each not in replies]:
                connection = waiting[waiting.index(wait(waiting)[0])]  # type: ignore[arg-type]
                reply = replies[connection] = connection.recv()
                if isinstance(reply, Failure):
                    raise self._blame(connection, reply.cause)
        except (EOFError, OSError):
            raise self._blame(connection, "its connection closed") from None
        return [replies[connection] for connection in self._connections]

    def _blame(self, connection: Connection, cause: str) -> RankError:
        """A rank that died is the cause of whatever its neighbours report."""
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        rank = self._connections.index(connection)
        return RankError(self.problem() or self._fail(f"tensor-parallel rank {rank}: {cause}"))


class _RanksGpus:
    """Only the ranks open them, so this process takes them to be full: all that can make way do."""

    name = GPU_MEMORY

    def free(self) -> int:
        return 0

    def capacity(self) -> int:
        return sys.maxsize


def plan_on_gpu_ranks(decoder: Decoder) -> list[ModelPart]:
    return [ModelPart("weights", sum(tensor.nbytes for tensor in decoder.tensors), _RanksGpus())]


def load_on_ranks(decoder: Decoder, options: LocalOptions, device: str) -> LoadedRunner:
    size = options.tensor_parallel_size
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
