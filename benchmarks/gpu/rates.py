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
    """The first third warms up, and lets the scheduler start to run ahead."""
    times = []
    for _ in range(repeats + (repeats + 1) // 2):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return statistics.median(times[-repeats:])


def time_tidemill(loaded, groups, sampling, repeats):
    config = replace(loaded.sizes.scheduler, max_pause_seconds=1e3)
    scheduler, draw = Scheduler(config, release=loaded.runner.release), random.Random(0)

    def words(count):
        return draw.choices(range(loaded.vocabulary), k=count)

    def add(prompt, max_tokens):
        context = SequenceContext(SamplingParams(**sampling), draw.getrandbits(63))
        scheduler.add(Sequence(prompt, max_tokens, Recorder(), context=context))

    def run():
        step, started = scheduler.schedule(), time.perf_counter()
        results = loaded.runner.execute(step)
        scheduler.pace(time.perf_counter() - started)
        scheduler.commit(results)

    def catch_up():
        run()
        while scheduler.waiting or any(each.uncomputed > 1 for each in scheduler.running):
            run()

    def one_step():
        for prefix, new in turns:
            add(prefix + words(new), 1)
        catch_up()

    turns = [(words(each.cached), each.new) for each in groups if each.new > 1]
    try:
        for each in groups:
            for _ in range(each.count * (each.new == 1)):
                add(words(each.cached), loaded.sizes.context_length - each.cached)
        return seconds_a_step(one_step, repeats)
    finally:
        for each in list(scheduler.running):
            scheduler.finish(each, Finish.ABORT)


@torch.inference_mode()
def time_transformers(model, group, sampling, repeats):
    """It would pad all sequences to the longest, so each group has a step of its own."""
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
    """One read of the weights and the KV, and a read and a write of each recurrent state."""
    details, config = loaded.info.details, loaded.sizes.scheduler
    state = details["state_bytes"]
    token = (details["kv_cache_bytes"] - config.cache_groups.get(RECURRENT, 0) * state) / details[
        "kv_tokens"
    ]
    own = (each.count * ((each.cached + each.new) * token + 2 * state) for each in groups)
    return details["weight_bytes"] + sum(own)


def measure(name, *, tiny, only_compile):
    gpu, (shape, quantised, case_count) = open_gpu(), MODELS[name]
    changes = TINY if tiny else FEW_LAYERS if only_compile else {}
    model = random_model(shape, gpu.device, getattr(torch, gpu.dtypes[0]), **changes)
    options = LocalOptions(
        "random",
        max_model_len=64 if tiny else 32768,
        max_num_seqs=256,
        kv_cache_memory="4MiB" if tiny else "2GiB" if only_compile else "16GiB",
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
        groups = [each.shrunk() for each in groups] if tiny else groups
        seconds = {"floor": floor_bytes(loaded, groups) / bandwidth}
        try:
            seconds["tidemill"] = time_tidemill(loaded, groups, sampling, 1 if tiny else 32)
            peer = (time_transformers(model, each, sampling, 1 if tiny else 6) for each in groups)
            seconds["transformers"] = sum(peer)
        except Exception:
            traceback.print_exc()
        figures = {key: round(1e3 * value, 3) for key, value in seconds.items()}
        tokens = sum(each.count * each.new for each in groups)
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
