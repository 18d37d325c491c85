"""Times steps of one model beside transformers and the bandwidth floor. Prints a line of JSON for
each case, in milliseconds a step: python -m benchmarks.gpu.rates MODEL"""

import argparse
import gc
import json
import random
import statistics
import time
import traceback
from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopPLogitsWarper

from backends.contract.sampling import SamplingParams
from backends.cuda.gpu import open_gpu
from backends.cuda.loading import load_on_cuda
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from benchmarks.gpu.shapes import FEW_LAYERS, TINY, decoder_of, random_model
from scheduler.cache.kinds import RECURRENT
from scheduler.policy import Scheduler
from scheduler.sequence import Finish, Sequence
from tests.support.runs import Recorder


class Group(NamedTuple):
    """In each step, `count` sequences add `new` tokens to about `cached` ones."""

    count: int
    cached: int
    new: int = 1

    def shrunk(self):
        return Group(min(self.count, 2), min(self.cached, 16), min(self.new, 3))


GREEDY = {"temperature": 0}
CASES = {
    "one stream": ([Group(1, 128)], GREEDY),
    "32 streams": ([Group(32, 128)], GREEDY),
    "a prompt of 2,048": ([Group(1, 0, 2048)], GREEDY),
    "256 streams": ([Group(256, 128)], GREEDY),
    "256 streams with a penalty": ([Group(256, 128)], GREEDY | {"repetition_penalty": 1.1}),
    "256 streams with top-p": ([Group(256, 128)], {"top_p": 0.9}),
    "255 streams and a prompt of 256": ([Group(255, 128), Group(1, 0, 256)], GREEDY),
    "63 streams and one at 32,000": ([Group(63, 128), Group(1, 32000)], GREEDY),
    "16 tokens after 32,000 cached": ([Group(1, 32000, 16)], GREEDY),
}
# Each has a shape, whether it is quantised, and how many of the cases it runs.
MODELS = {
    "qwen3-4b": ("qwen3-4b", False, len(CASES)),
    "qwen3-4b-q4_k": ("qwen3-4b", True, 4),
    "qwen3.5-4b": ("qwen3.5-4b", False, 3),
}


def seconds_a_step(step, repeats):
    """Return a step's median time. A first third warms up, and lets the scheduler run ahead."""
    times = []
    for _ in range(repeats + (repeats + 1) // 2):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return statistics.median(times[-repeats:])


def time_tidemill(loaded, groups, sampling, repeats):
    config = replace(loaded.sizes.scheduler, max_pause_seconds=1e3)
    scheduler = Scheduler(config, release=loaded.runner.release)
    rng = random.Random(0)

    def words(count):
        return rng.choices(range(loaded.vocabulary), k=count)

    def add(prompt, max_tokens):
        context = SequenceContext(SamplingParams(**sampling), rng.getrandbits(63))
        scheduler.add(Sequence(prompt, max_tokens, Recorder(), context=context))

    def run():
        step = scheduler.schedule()
        started = time.perf_counter()
        results = loaded.runner.execute(step)
        scheduler.pace(time.perf_counter() - started)
        scheduler.commit(results)

    def catch_up():
        run()
        while scheduler.waiting or any(sequence.uncomputed > 1 for sequence in scheduler.running):
            run()

    def one_step():
        for prefix, new in turns:
            add(prefix + words(new), 1)
        catch_up()

    turns = [(words(group.cached), group.new) for group in groups if group.new > 1]
    try:
        for group in groups:
            if group.new > 1:
                continue
            for _ in range(group.count):
                add(words(group.cached), loaded.sizes.context_length - group.cached)
        return seconds_a_step(one_step, repeats)
    finally:
        for sequence in list(scheduler.running):
            scheduler.finish(sequence, Finish.ABORT)


@torch.inference_mode()
def time_transformers(model, group, sampling, repeats):
    """Time one group. Each has a step of its own, or all would be padded to the longest."""
    shape = group.count, group.cached + group.new
    ids = torch.randint(model.config.vocab_size, shape, device=model.device)
    history, new = ids.split([group.cached, group.new], 1)
    cache = model(history, logits_to_keep=1).past_key_values if group.cached else None

    def step():
        logits = model(new, past_key_values=cache, logits_to_keep=1).logits[:, 0].float()
        if penalty := sampling.get("repetition_penalty"):
            logits = RepetitionPenaltyLogitsProcessor(penalty)(ids, logits)
        if top_p := sampling.get("top_p"):
            return TopPLogitsWarper(top_p)(ids, logits).softmax(1).multinomial(1).tolist()
        return logits.argmax(1).tolist()

    return seconds_a_step(step, repeats)


def floor_bytes(loaded, groups):
    """Return a step's least traffic: weights and KV read, and each state read and written."""
    details = loaded.info.details
    config = loaded.sizes.scheduler
    state = details["state_bytes"]
    all_states = config.cache_groups.get(RECURRENT, 0) * state
    token = (details["kv_cache_bytes"] - all_states) / details["kv_tokens"]
    own = (group.count * ((group.cached + group.new) * token + 2 * state) for group in groups)
    return details["weight_bytes"] + sum(own)


def measure(name, *, tiny, only_compile):
    """Print each case's figures, and yield whether all of them could be measured."""
    gpu = open_gpu()
    shape, quantised, case_count = MODELS[name]
    changes = {}
    kv_cache_memory = "16GiB"
    if tiny:
        changes = TINY
        kv_cache_memory = "4MiB"
    elif only_compile:
        changes = FEW_LAYERS
        kv_cache_memory = "2GiB"
    model = random_model(shape, gpu.device, getattr(torch, gpu.dtypes[0]), **changes)
    options = LocalOptions(
        "random",
        max_model_len=64 if tiny else 32768,
        max_num_seqs=256,
        kv_cache_memory=kv_cache_memory,
    )
    started = time.perf_counter()
    loaded = load_on_cuda(decoder_of(model, quantised=quantised), options, gpu)
    if only_compile:
        return
    gc.freeze()  # As the server does once its models are loaded.
    about = {"model": name, "device": loaded.description, "load_s": time.perf_counter() - started}
    memory = torch.ones(1 << (10 if tiny else 29), device=gpu.device)
    bandwidth = memory.nbytes / seconds_a_step(lambda: memory.sum().item(), 10)
    print(json.dumps(about | {"bytes_per_second": bandwidth}), flush=True)
    for case, (groups, sampling) in list(CASES.items())[:case_count]:
        groups = [group.shrunk() for group in groups] if tiny else groups
        seconds = {"floor": floor_bytes(loaded, groups) / bandwidth}
        try:
            seconds["tidemill"] = time_tidemill(loaded, groups, sampling, 1 if tiny else 32)
            peer = (time_transformers(model, group, sampling, 1 if tiny else 6) for group in groups)
            seconds["transformers"] = sum(peer)
        except Exception:
            traceback.print_exc()
        figures = {key: round(1e3 * value, 3) for key, value in seconds.items()}
        tokens = sum(group.count * group.new for group in groups)
        print(json.dumps({"model": name, "case": case, "tokens": tokens} | figures), flush=True)
        yield "transformers" in seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--tiny", action="store_true", help="shapes for Triton's interpreter")
    parser.add_argument("--only-compile", action="store_true", help="fill Triton's cache, and end")
    given = parser.parse_args()
    measured = list(measure(given.model, tiny=given.tiny, only_compile=given.only_compile))
    raise SystemExit(not all(measured))
