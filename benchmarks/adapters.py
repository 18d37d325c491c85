"""Eight adapters against their base: python -m benchmarks.adapters FOLDER [FLAGS]

FOLDER is a model in safetensors. The adapters have rank 16, on all of its linear layers.
"""

import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.support.adapters import write_adapter
from tests.support.server import TEXT, Server

ADAPTERS = [f"adapter-{number}" for number in range(8)]
TOKENS = 64
PAIRS = 5


def token_times(server, model, number):
    """Stream a reply, and return the time at which each event came."""
    body = {"model": model, "prompt": f"Story {number}:", "max_tokens": TOKENS, "stream": True}
    with server.http.stream("POST", TEXT, json=body | {"ignore_eos": True}) as response:
        return [time.perf_counter() for line in response.iter_lines() if line]


def rate(server, models):
    started = time.perf_counter()
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(token_times, [server] * len(models), models, range(len(models))))
    return len(models) * TOKENS / (time.perf_counter() - started)


def compare(server, adapters):
    base = ["base"] * len(adapters)
    pairs = [(rate(server, base), rate(server, adapters)) for _ in range(PAIRS)]
    ratio = median(adapted / plain for plain, adapted in pairs)
    plain, adapted = map(median, zip(*pairs, strict=True))
    print(f"{len(adapters)} streams: {adapted:.1f} against {plain:.1f} tokens/s, ratio {ratio:.2f}")


def longest_pause_while_loading(server):
    """Load all adapters while a stream runs. Return its longest and its usual gap."""
    gaps = []
    for name in ADAPTERS:
        with ThreadPoolExecutor(1) as pool:
            stream = pool.submit(token_times, server, "base", 0)
            time.sleep(0.3)
            server.post("/load_lora_adapter", lora_name=name, lora_path=name)
            assert not stream.done(), "the stream ended before the load"
        gaps += [later - earlier for earlier, later in pairwise(stream.result())]
    return max(gaps), median(gaps)


def distance_from_peft(server, model, folder, name):
    """Have an adapter write. Return how far its logprobs are from PEFT's, and from the base's."""
    sampling = {"max_new_tokens": TOKENS, "ignore_eos": True, "seed": 0}
    fields = {"sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0}
    meta = server.post("/generate", model=name, text="The tide", **fields)["meta_info"]
    entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    ids = torch.tensor([token for _, token, _ in entries])
    ours = torch.tensor([logprob for logprob, _, _ in entries[1:]])

    def distance(reference):
        with torch.no_grad():
            logprobs = reference(ids[None]).logits[0, :-1].log_softmax(-1)
        return (logprobs[range(len(ours)), ids[1:]] - ours).abs().max().item()

    base = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    from_base = distance(base)
    return distance(PeftModel.from_pretrained(base, folder / name)), from_base


def main(model, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for seed, name in enumerate(ADAPTERS):
            write_adapter(folder / name, model, seed, rank=16, spread=0.02)
        # An adapter with defaults of its own takes longer to load.
        shutil.copy(Path(model, "generation_config.json"), folder / ADAPTERS[0])
        file_bytes = sum(path.stat().st_size for path in folder.glob("*/*"))
        # Drafts would depend on what each adapter happens to write.
        flags = "-a", "base", "--lora-dir", folder, "--no-speculation", *flags
        with Server(model, *flags) as server:
            process = psutil.Process(server.process.pid)
            rate(server, ["base"] * len(ADAPTERS))
            before = process.memory_info().rss
            longest, usual = longest_pause_while_loading(server)
            print(f"while loading: a gap of {longest:.3f} s at most, and usually {usual:.3f} s")
            rate(server, ADAPTERS)
            growth = process.memory_info().rss - before
            print(f"memory: {growth >> 20} MiB more, for files of {file_bytes >> 20} MiB")
            compare(server, ADAPTERS)
            compare(server, ADAPTERS[:1])
            distances = [distance_from_peft(server, model, folder, name) for name in ADAPTERS]
            from_peft, from_base = map(max, zip(*distances, strict=True))
            print(f"logprobs: within {from_peft:.4f} of PEFT's, and {from_base:.1f} of the base's")


if __name__ == "__main__":
    main(*sys.argv[1:])
