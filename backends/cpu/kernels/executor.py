"""Runs a recorded program on a team of threads, with no Python and no OpenMP in between.

Each instruction is split into tasks, and all tasks are numbered in one sequence of tickets that
never restarts. Any thread claims the next ticket once the tasks it depends on are done. Nobody
waits for a thread, only for a task, so a helper that wakes late just does less of the work.

Tickets are dealt in turn to several queues. A thread empties its own before it looks at the others,
so that few threads contend for one counter.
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
COUNTER_BYTES = 128
DONE, LIMIT, SLEEPERS, QUEUES = range(0, 4 * COUNTER_BYTES, COUNTER_BYTES)
THREADS_PER_QUEUE = 4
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
    queues: int
    wake_reader: int
    wake_writer: int


INSTRUCTION_BYTES, TICKETS_BYTES = 8 * len(Instruction._fields), 8 * len(Tickets._fields)


@helper
def task_count(instruction: Instruction, threads: int) -> int:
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
        ticket += task_count(instruction, team.threads) if start <= index < stop else 0
        fields[2] = ticket
    return ticket


@helper
def _wait_for(team: TeamState, done: int) -> None:
    spins = 0
    while atomic_load(team.counters + DONE) < done:
        spins += 1
        back_off(spins > SPINS_BEFORE_YIELD)


@helper
def _work(team: TeamState, limit: int, thread: int, scratch: int) -> None:
    for index in range(team.instruction_count):
        # A late helper may read the next run's plan. It claims nothing then, for all tickets
        # below its limit are taken.
        tickets = read(Tickets, team.tickets + index * TICKETS_BYTES)
        if tickets.first >= limit:
            return
        if tickets.first == tickets.end:
            continue
        _wait_for(team, min(tickets.ready_at, limit))
        step, done = read(Instruction, team.instructions + index * INSTRUCTION_BYTES), 0
        for turn in range(team.queues):
            number = (thread // THREADS_PER_QUEUE + turn) % team.queues
            queue = team.counters + QUEUES + number * COUNTER_BYTES
            while True:
                ticket = atomic_load(queue)
                if ticket >= min(tickets.end, limit):
                    break
                if thread == 0 and atomic_load(team.counters + SLEEPERS):
                    write_pipe(team.wake_writer, scratch, atomic_swap(team.counters + SLEEPERS, 0))
                if compare_and_swap(queue, ticket, ticket + team.queues):
                    task, tasks = ticket - tickets.first, tickets.end - tickets.first
                    call_kernel(step.kernel, step.arguments, task, tasks, scratch)
                    done += 1
        if done:
            atomic_add(team.counters + DONE, done)


def lead(variant: Variant) -> Kernel:
    """Run instructions `start` to `stop` once."""

    def kernel(state: int, start: int, stop: int, scratch: int) -> None:
        team = read(TeamState, state)
        limit = _plan(team, start, stop)
        atomic_swap(team.counters + LIMIT, limit)
        _work(team, limit, 0, scratch)
        _wait_for(team, limit)

    return kernel


def assist(variant: Variant) -> Kernel:
    """Help with every run, and sleep in between, until the wake pipe is closed."""

    def kernel(state: int, thread: int, _: int, scratch: int) -> None:
        team = read(TeamState, state)
        while True:
            limit = atomic_load(team.counters + LIMIT)
            _work(team, limit, thread, scratch)
            if atomic_load(team.counters + LIMIT) != limit:
                continue
            atomic_add(team.counters + SLEEPERS, 1)
            if read_pipe(team.wake_reader, scratch, 1) == 0:
                return

    return kernel
