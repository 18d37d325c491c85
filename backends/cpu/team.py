"""The threads that replay a program. They run native code only, outside the GIL."""

from __future__ import annotations

import os
import threading

from backends.cpu.arena import address
from backends.cpu.kernels import executor
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Variant, compile_kernel
from backends.cpu.kernels.memory import to_bytes
from backends.cpu.program import Program
from scheduler.arithmetic import ceil_div

_WAKE_WRITERS: set[int] = set()


def _close_inherited_writers() -> None:
    """Helpers end when their pipe closes, so a forked child must not keep it open."""
    while _WAKE_WRITERS:
        os.close(_WAKE_WRITERS.pop())


os.register_at_fork(after_in_child=_close_inherited_writers)


class Team:
    """The threads of one program. The caller of `run` is one; only one may call it at a time."""

    def __init__(self, program: Program, isa: Isa, threads: int, scratch_bytes: int) -> None:
        arena = program.arena
        count = len(program.instructions)
        self._lead = compile_kernel(executor.lead, Variant(isa)).ctypes
        self._assist_kernel = compile_kernel(executor.assist, Variant(isa)).ctypes
        self._wake_reader, self._wake_writer = os.pipe()
        _WAKE_WRITERS.add(self._wake_writer)
        queues = ceil_div(threads, executor.THREADS_PER_QUEUE)
        first_tickets = [
            queue.to_bytes(executor.COUNTER_BYTES, "little") for queue in range(queues)
        ]
        state = executor.TeamState(
            instructions=arena.keep(b"".join(map(to_bytes, program.instructions))),
            instruction_count=count,
            tickets=arena.reserve(count * executor.TICKETS_BYTES),
            counters=arena.keep(bytes(executor.QUEUES) + b"".join(first_tickets)),
            threads=threads,
            queues=queues,
            wake_reader=self._wake_reader,
            wake_writer=self._wake_writer,
            adapted_rows=address(program.adapted_rows),
        )
        self._state = arena.keep(to_bytes(state))
        self._scratch = arena.reserve(scratch_bytes)
        self._arena = arena
        self._helpers = [
            threading.Thread(
                target=self._assist,
                args=(thread, arena.reserve(scratch_bytes)),
                name="tidemill-kernels",
                daemon=True,
            )
            for thread in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def _assist(self, thread: int, scratch: int) -> None:
        # As a method, it keeps the arena alive for as long as the thread can touch it.
        self._assist_kernel(self._state, thread, 0, scratch)

    def run(self, start: int, stop: int) -> None:
        """Run the instructions from `start` to `stop`, and return when they are done."""
        self._lead(self._state, start, stop, self._scratch)

    def close(self) -> None:
        _WAKE_WRITERS.discard(self._wake_writer)
        os.close(self._wake_writer)
        for helper in self._helpers:
            helper.join()
        os.close(self._wake_reader)
