"""How a model's steps scale with threads: python -m benchmarks.scaling predict|measure MODEL

`measure` runs real threads, up to this machine's cores. `predict` needs only one core: it times
each task that a larger team would get, and deals each stage's tasks out to that team. Memory is no
limit there, so a real machine may stop sooner.
"""

import argparse
import contextlib
import ctypes
import heapq
import time
from array import array
from collections import Counter
from itertools import pairwise
from unittest import mock

import numpy as np

from backends.contract.sampling import SamplingParams
from backends.cpu import program, runner
from backends.cpu.kernels.executor import task_count
from backends.cpu.kernels.jit import compile_kernel
from backends.cpu.kv_cache import KvCache
from backends.cpu.loading import load_on_cpu
from backends.runtime.machine import usable_cpus
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice

# Assumed: a few transfers of a cache line between cores.
STAGE_SECONDS, CLAIM_SECONDS = 1e-6, 1e-7
PROMPT_ROWS = 512
KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
kernel_names = {}


def compile_and_name(build, variant):
    compiled = compile_kernel(build, variant)
    kernel_names[compiled.address] = build.__name__
    return compiled


class TimedTeam:
    """Runs a team's tasks one by one, and keeps the seconds of each."""

    def __init__(self, recorded, isa, threads, scratch_bytes):
        self.instructions, self.threads = recorded.instructions, threads
        self.scratch = recorded.arena.reserve(scratch_bytes)
        empty = KERNEL(ctypes.cast(ctypes.CDLL(None).abs, ctypes.c_void_p).value)
        self.overhead = min(self.timed(empty, 0, 0, 1) for _ in range(1000))

    def clear(self):
        self.seconds, self.names, self.stage_ends, self.inside = [], [], [], 0.0

    def timed(self, kernel, arguments, task, tasks):
        started = time.perf_counter()
        kernel(arguments, task, tasks, self.scratch)
        return time.perf_counter() - started

    def run(self, start, stop):
        started = time.perf_counter()
        for each in self.instructions[start:stop]:
            if each.starts_stage:
                self.stage_ends.append(len(self.seconds))
            kernel, tasks = KERNEL(each.kernel), task_count(each, self.threads)
            for task in range(tasks):
                self.seconds.append(self.timed(kernel, each.arguments, task, tasks) - self.overhead)
                self.names.append(kernel_names[each.kernel])
        self.stage_ends.append(len(self.seconds))
        self.inside += time.perf_counter() - started

    def close(self):
        pass


@contextlib.contextmanager
def loaded(arguments, threads):
    class WrittenCache(KvCache):
        """Memory that was never written is one shared page, which would flatter attention."""

        def _reserve(self, arena, layers, count, before=0):
            region = super()._reserve(arena, layers, count, before)
            if layers and not before:
                start, stride = self.places[layers[0]]
                ctypes.memset(start, 0, stride * min(count, arguments.depth // 16 + 1))
            return region

    options = LocalOptions(
        arguments.model,
        threads=threads,
        max_model_len=max(arguments.depth, PROMPT_ROWS) + 1,
        max_num_batched_tokens=PROMPT_ROWS,
        kv_cache_memory=arguments.kv_cache_memory,
        kv_cache_dtype=arguments.kv_cache_dtype,
        dtype=arguments.dtype,
        instruction_set=arguments.instruction_set,
        skip_tokenizer_init=True,
    )
    with (
        mock.patch.object(runner, "KvCache", WrittenCache),
        mock.patch.object(program, "compile_kernel", compile_and_name),
    ):
        model = load_on_cpu(open_source(options).decoder, options)
    with contextlib.closing(model.runner):
        yield model


def steps(model, depth):
    """Each has a name, its slices, and how often to repeat it."""
    config = model.sizes.scheduler

    def piece(start, end, number=0):
        tokens = array("i", np.random.default_rng(number).integers(0, model.vocabulary, end))
        blocks = [number * 8 + block for block in range(end // config.block_size + 1)]
        context = SequenceContext(SamplingParams(temperature=0.8, top_k=40), key=number)
        windows = [block % config.window_blocks for block in blocks] if config.window else []
        states = ((start, number), (end, number)) if config.states else ()
        tables = array("i", blocks), context, array("i", windows)
        return Slice(tokens, end, start, end, end - 1, end, end - 1, *tables, states)

    yield "prompt", [piece(0, PROMPT_ROWS)], 2
    yield "one stream", [piece(100, 101)], 9
    yield "eight streams", [piece(100, 101, number) for number in range(8)], 5
    yield f"one stream at {depth:,}", [piece(depth - 1, depth)], 5


def seconds_of(model, step):
    started = time.perf_counter()
    model.runner.execute(step)
    return time.perf_counter() - started


def measure(arguments):
    cores, first = usable_cpus(), {}
    for threads in arguments.threads or sorted({min(2**power, cores) for power in range(10)}):
        with loaded(arguments, threads) as model:
            for name, step, repeats in steps(model, arguments.depth):
                seconds = min(seconds_of(model, step) for _ in range(repeats))
                rows, gain = (
                    sum(each.end - each.start for each in step),
                    first.setdefault(name, seconds) / seconds,
                )
                print(
                    f"{threads:3} threads, {name}: {rows / seconds:.1f} tokens/s, {gain:.2f} times"
                )


def stage_seconds(tasks, threads):
    free_at = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(free_at, free_at[0] + CLAIM_SECONDS + seconds)
    return max(free_at) + STAGE_SECONDS


def profile(model, step, repeats):
    """For each stage: the kernel of its longest task, its seconds of work, and the team's."""
    team, runs = model.runner._team, []
    for _ in range(repeats):
        team.clear()
        outside = seconds_of(model, step) - team.inside
        runs.append([*team.seconds, outside])
    # The least of each, because one interrupt would hold up a whole stage.
    *seconds, outside = np.min(runs, axis=0)
    yield "python", outside, outside
    for start, end in pairwise([0, *team.stage_ends]):
        if tasks := seconds[start:end]:
            name = team.names[start + np.argmax(tasks)]
            yield name, sum(tasks), stage_seconds(tasks, team.threads)


def predict(arguments):
    for threads in arguments.threads or (16, 64):
        with mock.patch.object(runner, "Team", TimedTeam), loaded(arguments, threads) as model:
            for name, step, repeats in steps(model, arguments.depth):
                work, taken = Counter(), Counter()
                for kernel, alone, together in profile(model, step, repeats):
                    work[kernel] += alone
                    taken[kernel] += together
                rows, total = sum(each.end - each.start for each in step), taken.total()
                busy = work.total() / threads / total
                print(f"{threads:3} threads, {name}: {rows / total:.1f} tokens/s, {busy:.0%} busy")
                for kernel, seconds in taken.most_common(5):
                    busy = work[kernel] / threads / seconds
                    print(f"{kernel:>24}: {seconds / total:4.0%} of the time, {busy:4.0%} busy")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["predict", "measure"])
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, nargs="+")
    parser.add_argument("--depth", type=int, default=32_000)
    parser.add_argument("--kv-cache-memory")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--instruction-set")
    given = parser.parse_args(arguments)
    {"predict": predict, "measure": measure}[given.mode](given)


if __name__ == "__main__":
    main()
