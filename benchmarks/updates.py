"""New weights against a new engine: python -m benchmarks.updates MODEL"""

import subprocess
import sys
import tempfile
import time
from statistics import median

from transformers import AutoModelForCausalLM, AutoTokenizer

from tidemill import Engine

ROUNDS = 7
FIRST_ENGINE = """
import sys, time
from tidemill import Engine
started = time.perf_counter()
Engine(sys.argv[1])
print(time.perf_counter() - started)
"""


def timed(work, *arguments):
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def scores(engine):
    result = engine.generate("The tide", {"max_new_tokens": 16, "seed": 0}, return_logprob=True)
    return result["meta_info"]["output_token_logprobs"]


def main(name):
    model = AutoModelForCausalLM.from_pretrained(name)
    seconds = {"tensors": [], "folder": [], "next Engine": [], "first Engine": []}
    with Engine(name) as engine, tempfile.TemporaryDirectory() as folder:
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        for _ in range(ROUNDS):
            for weight in model.parameters():
                weight.data *= 1.01
            seconds["tensors"].append(timed(engine.update_weights, model.named_parameters())[0])
            from_tensors = scores(engine)
            model.save_pretrained(folder)
            seconds["folder"].append(timed(engine.update_weights, folder)[0])
            taken, fresh = timed(Engine, folder)
            seconds["next Engine"].append(taken)
            with fresh:
                assert from_tensors == scores(engine) == scores(fresh), "the bits differ"
            first = subprocess.check_output([sys.executable, "-c", FIRST_ENGINE, folder])
            seconds["first Engine"].append(float(first))
    for way, times in seconds.items():
        print(f"{way}: {median(times):.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
