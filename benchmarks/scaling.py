"""Measures how a model's steps scale with threads: python -m benchmarks.scaling MODEL"""

import argparse
import contextlib
import time
from array import array
from unittest import mock

import numpy as np

from backends.contract.sampling import SamplingParams
from backends.cpu import runner
from backends.cpu.kv_cache import KvCache
from backends.cpu.loading import load_on_cpu
from backends.runtime.machine import usable_cpus
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from scheduler.cache.kinds import RECURRENT
from scheduler.config import BLOCK_SIZE
from scheduler.step import Slice

PROMPT_ROWS = 512


@contextlib.contextmanager
def loaded(arguments, threads):
    class WrittenCache(KvCache):
        """Memory that was never written is one shared page, which would flatter attention."""

        def _allocate(self, arena, kind, count):
            region = super()._allocate(arena, kind, count)
            if kind != RECURRENT:
                blocks = arguments.depth // BLOCK_SIZE + 1
                np.frombuffer(region.memory, np.uint8)[: blocks * region.item_bytes] = 0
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
    with mock.patch.object(runner, "KvCache", WrittenCache):
        model = load_on_cpu(open_source(options).decoder, options)
    with contextlib.closing(model.runner):
        yield model


def slice_of(model, start, end, number=0):
    """Return a slice of random tokens for the sequence with this number."""
    groups = model.sizes.scheduler.cache_groups
    blocks = [number * 8 + block for block in range(end // BLOCK_SIZE + 1)]
    block_tables = tuple(
        array("i", [block % count for block in blocks])
        for kind, count in groups.items()
        if kind != RECURRENT
    )
    return Slice(
        tokens=array("i", np.random.default_rng(number).integers(0, model.vocabulary, end)),
        prompt_length=end,
        start=start,
        end=end,
        logits_from=end - 1,
        logits_end=end,
        sample_from=end - 1,
        block_tables=block_tables,
        context=SequenceContext(SamplingParams(temperature=0.8, top_k=40), key=number),
        states=((start, number), (end, number)) if RECURRENT in groups else (),
    )


def steps(model, depth):
    """Yield each step's name, its slices, and how often to repeat it."""
    yield "prompt", [slice_of(model, 0, PROMPT_ROWS)], 2
    yield "one stream", [slice_of(model, 100, 101)], 9
    yield "eight streams", [slice_of(model, 100, 101, number) for number in range(8)], 5
    yield f"one stream at {depth:,}", [slice_of(model, depth - 1, depth)], 5


def seconds_of(model, step):
    started = time.perf_counter()
    model.runner.execute(step)
    return time.perf_counter() - started


def measure(arguments):
    powers_of_two = sorted({min(2**power, usable_cpus()) for power in range(10)})
    seconds_with_fewest = {}
    for threads in arguments.threads or powers_of_two:
        with loaded(arguments, threads) as model:
            for name, step, repeats in steps(model, arguments.depth):
                seconds = min(seconds_of(model, step) for _ in range(repeats))
                rate = sum(slice_.end - slice_.start for slice_ in step) / seconds
                speedup = seconds_with_fewest.setdefault(name, seconds) / seconds
                print(f"{threads:3} threads, {name}: {rate:.1f} tokens/s, {speedup:.2f} times")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, nargs="+")
    parser.add_argument("--depth", type=int, default=32_000)
    parser.add_argument("--kv-cache-memory")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--instruction-set")
    measure(parser.parse_args(arguments))


if __name__ == "__main__":
    main()
