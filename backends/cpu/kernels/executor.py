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
# A task must be worth claiming from a shared counter, and short enough to even out the threads.
SHORTEST_TASK_NS = 1_500
LONGEST_TASK_NS = 60_000
SPINS_BEFORE_YIELD = 256


class Instruction(NamedTuple):
    """One recorded kernel call, with a rough cost that decides how many tasks it becomes."""

    kernel: int
    arguments: int
    units: int  # The address of this step's count of rows or sections.
    tasks_per_unit: int  # At most; 0 for one task in all.
    fixed_ns: int
    unit_ns: int
    starts_stage: int  # Whether it depends on the instructions just before it.
    starts_adapted_stage: int  # The same, in a run in which the calls for adapters have work.


class Tickets(NamedTuple):
    """An instruction's tickets in this run. They may start once `ready_at` tasks are done."""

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
    adapted_rows: int  # The address of their number.


INSTRUCTION_BYTES = 8 * len(Instruction._fields)
TICKETS_BYTES = 8 * len(Tickets._fields)


@helper
def task_count(instruction: Instruction, threads: int) -> int:
    """Cut an instruction into tasks that are short, and as many for each thread."""
    units = int64s(instruction.units)[0]
    if not units:
        return 0
    cost = instruction.fixed_ns + units * instruction.unit_ns
    even = round_up(cost // LONGEST_TASK_NS + 1, threads)
    most = min(cost // SHORTEST_TASK_NS, units * instruction.tasks_per_unit)
    return int(max(1, min(even, most)))


@helper
def _plan(team: TeamState, start: int, stop: int) -> int:
    """Give out tickets to instructions `start` to `stop`, and return the end of the last."""
    ticket = ready_at = atomic_load(team.counters + LIMIT)
    is_adapted = int64s(team.adapted_rows)[0] > 0
    for index in range(team.instruction_count):
        instruction = read(Instruction, team.instructions + index * INSTRUCTION_BYTES)
        if instruction.starts_adapted_stage if is_adapted else instruction.starts_stage:
            ready_at = ticket
        fields = int64s(team.tickets + index * TICKETS_BYTES)
        fields[0] = ready_at
        fields[1] = ticket
        if start <= index < stop:
            ticket += task_count(instruction, team.threads)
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
    """Claim and run tasks, instruction by instruction, until all below `limit` are claimed."""
    for index in range(team.instruction_count):
        # A late helper may read the next run's plan. It claims nothing then, for all tickets
        # below its limit are taken.
        tickets = read(Tickets, team.tickets + index * TICKETS_BYTES)
        if tickets.first >= limit:
            return
        if tickets.first == tickets.end:
            continue
        _wait_for(team, min(tickets.ready_at, limit))
        instruction = read(Instruction, team.instructions + index * INSTRUCTION_BYTES)
        done = 0
        for turn in range(team.queues):
            number = (thread // THREADS_PER_QUEUE + turn) % team.queues
            queue = team.counters + QUEUES + number * COUNTER_BYTES
            while True:
                ticket = atomic_load(queue)
                if ticket >= min(tickets.end, limit):
                    break
                if thread == 0 and atomic_load(team.counters + SLEEPERS):
                    # One byte wakes one helper.
                    sleepers = atomic_swap(team.counters + SLEEPERS, 0)
                    write_pipe(team.wake_writer, scratch, sleepers)
                if compare_and_swap(queue, ticket, ticket + team.queues):
                    task = ticket - tickets.first
                    tasks = tickets.end - tickets.first
                    call_kernel(instruction.kernel, instruction.arguments, task, tasks, scratch)
                    done += 1
        if done:
            atomic_add(team.counters + DONE, done)


def lead(variant: Variant) -> Kernel:
    """Build the calling thread's kernel, which runs instructions `start` to `stop` once."""

    def kernel(state: int, start: int, stop: int, scratch: int) -> None:
        team = read(TeamState, state)
        limit = _plan(team, start, stop)
        atomic_swap(team.counters + LIMIT, limit)
        _work(team, limit, 0, scratch)
        _wait_for(team, limit)

    return kernel


def assist(variant: Variant) -> Kernel:
    """Build a helper's kernel, which joins every run until the wake pipe is closed."""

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
