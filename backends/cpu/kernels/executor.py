"""Runs a recorded program on a team of threads, with no Python and no OpenMP in between.

Each instruction is split into tasks, and all tasks are numbered in one sequence of tickets that
never restarts. Any thread claims the next ticket once the tasks it depends on are done. Nobody
waits for a thread, only for a task, so a helper that wakes late just does less of the work.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.jit import Kernel, Variant, helper
from backends.cpu.kernels.memory import int64s, read, round_up
from backends.cpu.kernels.system import (
    atomic_add,
    atomic_load,
    atomic_swap,
    back_off,
    call_kernel,
    compare_and_swap,
    read_pipe,
    write_pipe,
)

# Offsets of the shared counters, each on cache lines of its own.
CLAIMED, DONE, LIMIT, SLEEPERS, COUNTER_BYTES = 0, 128, 256, 384, 512
SHORTEST_TASK_NS, LONGEST_TASK_NS = 1_500, 60_000
SPINS_BEFORE_YIELD = 256


class Instruction(NamedTuple):
    kernel: int
    arguments: int
    units: int  # The address of this step's count of rows or spans.
    tasks_per_unit: int  # At most; 0 for one task in all.
    fixed_ns: int
    unit_ns: int
    starts_stage: int  # Whether it depends on the instructions just before it.


class Tickets(NamedTuple):
    ready_at: int
    first: int
    end: int


class TeamState(NamedTuple):
    instructions: int
    instruction_count: int
    tickets: int
    counters: int
    threads: int
    wake_reader: int
    wake_writer: int


INSTRUCTION_BYTES, TICKETS_BYTES = 8 * len(Instruction._fields), 8 * len(Tickets._fields)


@helper
def _task_count(instruction: Instruction, threads: int) -> int:
    units = int64s(instruction.units)[0]
    if not units:
        return 0
    cost = instruction.fixed_ns + units * instruction.unit_ns
    even = round_up(cost // LONGEST_TASK_NS + 1, threads)
    return int(max(1, min(even, cost // SHORTEST_TASK_NS, units * instruction.tasks_per_unit)))


@helper
def _plan(team: TeamState, start: int, stop: int) -> int:
    ticket = ready_at = atomic_load(team.counters + LIMIT)
    for index in range(team.instruction_count):
        instruction = read(Instruction, team.instructions + index * INSTRUCTION_BYTES)
        ready_at = ticket if instruction.starts_stage else ready_at
        fields = int64s(team.tickets + index * TICKETS_BYTES)
        fields[0], fields[1] = ready_at, ticket
        ticket += _task_count(instruction, team.threads) if start <= index < stop else 0
        fields[2] = ticket
    return ticket


@helper
def _work(team: TeamState, limit: int, scratch: int, leads: bool) -> None:
    index, spins = 0, 0
    while True:
        ticket = atomic_load(team.counters + CLAIMED)
        if ticket >= limit:
            return
        if leads and atomic_load(team.counters + SLEEPERS):
            write_pipe(team.wake_writer, scratch, atomic_swap(team.counters + SLEEPERS, 0))
        # A late helper may read a plan that is being rewritten; its claim below then fails.
        tickets = read(Tickets, team.tickets + index * TICKETS_BYTES)
        if ticket >= tickets.end:
            index = min(index + 1, team.instruction_count - 1)
        elif atomic_load(team.counters + DONE) < tickets.ready_at:
            spins += 1
            back_off(spins > SPINS_BEFORE_YIELD)
        elif compare_and_swap(team.counters + CLAIMED, ticket, ticket + 1):
            step = read(Instruction, team.instructions + index * INSTRUCTION_BYTES)
            task, tasks = ticket - tickets.first, tickets.end - tickets.first
            call_kernel(step.kernel, step.arguments, task, tasks, scratch)
            atomic_add(team.counters + DONE, 1)
            spins = 0


def lead(variant: Variant) -> Kernel:
    """Run instructions `start` to `stop` once."""

    def kernel(state: int, start: int, stop: int, scratch: int) -> None:
        team = read(TeamState, state)
        limit = _plan(team, start, stop)
        atomic_swap(team.counters + LIMIT, limit)
        _work(team, limit, scratch, True)
        spins = 0
        while atomic_load(team.counters + DONE) < limit:
            spins += 1
            back_off(spins > SPINS_BEFORE_YIELD)

    return kernel


def assist(variant: Variant) -> Kernel:
    """Help with every run, and sleep in between, until the wake pipe is closed."""

    def kernel(state: int, _start: int, _stop: int, scratch: int) -> None:
        team = read(TeamState, state)
        while True:
            limit = atomic_load(team.counters + LIMIT)
            _work(team, limit, scratch, False)
            if atomic_load(team.counters + LIMIT) != limit:
                continue
            atomic_add(team.counters + SLEEPERS, 1)
            if read_pipe(team.wake_reader, scratch, 1) == 0:
                return

    return kernel
