"""The Python between two decode steps of 256 rows: python -m benchmarks.gpu.python_time

It needs no GPU. The scheduler, the runner and Triton's choice of kernels are real, and launches are
stubbed. A replayed graph keeps an imagined GPU busy for as long as an H100 needs at the least.
"""

import gc
import statistics
import time
from dataclasses import replace

import numpy as np

from backends.contract.sampling import SamplingParams
from backends.cuda.loading import load_on_cuda
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from backends.runtime.transcripts import Transcript
from benchmarks.gpu.shapes import TINY, decoder_of, random_model
from benchmarks.gpu.stand_in import StandInGpu, launches_stubbed
from scheduler.policy import Scheduler
from scheduler.sequence import Sequence

ROWS, PROMPT, STEPS = 256, 128, 256
# Qwen3-4B's weights and the KV of these rows halfway through their replies, at 3.35 TB/s.
STEP_SECONDS = (8.04e9 + ROWS * (PROMPT + STEPS / 2) * 147456) / 3.35e12
SAMPLING = {
    "greedy": {"temperature": 0},
    "top-k and top-p": {"top_k": 20, "top_p": 0.9},
    "with penalties": {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 1},
}


class TimedGpu(StandInGpu):
    def __init__(self):
        super().__init__("cpu")
        self.busy_until, self.idle, self.waited = 0.0, [], 0.0

    def capture(self, work):
        result = work()

        def replay():
            now = time.perf_counter()
            self.idle.append(max(0.0, now - self.busy_until))
            self.busy_until = max(now, self.busy_until) + STEP_SECONDS
            return result

        return replay

    def download(self, values):
        done = self.busy_until

        def wait():
            started = time.perf_counter()
            while time.perf_counter() < done:
                pass
            self.waited += time.perf_counter() - started
            return np.zeros(values.shape, np.float32)

        return wait


def milliseconds(gpu, loaded, sampling, **scheduling):
    """The GPU's mean wait for a step, and the median of all the Python in one."""
    config = replace(loaded.sizes.scheduler, **scheduling)
    scheduler, python = Scheduler(config, release=loaded.runner.release), []
    for number in range(ROWS):
        context = SequenceContext(SamplingParams(**sampling), number)
        scheduler.add(Sequence([1] * PROMPT, STEPS, Transcript(), context=context))
    while scheduler.running or scheduler.waiting:
        started, gpu.waited, gpu.idle = time.perf_counter(), 0.0, []
        step = scheduler.schedule()
        scheduler.pace(STEP_SECONDS)
        scheduler.commit(loaded.runner.execute(step))
        if len(step) == ROWS == sum(piece.end - piece.start for piece in step):
            python.append((sum(gpu.idle), time.perf_counter() - started - gpu.waited))
    assert len(python) > STEPS * 0.9
    idle, total = zip(*python, strict=True)
    return 1e3 * statistics.mean(idle), 1e3 * statistics.median(total)


def main():
    gpu, decoder = TimedGpu(), decoder_of(random_model("qwen3-4b", "cpu", **TINY))
    options = LocalOptions("random", max_num_seqs=ROWS, max_model_len=PROMPT + STEPS)
    print(f"Milliseconds, with steps of {1e3 * STEP_SECONDS:.1f} on the GPU")
    print(f"{'':16}{'between steps':>16}{'in all':>10}{'between, not running ahead':>30}")
    with launches_stubbed():
        loaded = load_on_cuda(decoder, options, gpu)
        gc.freeze()  # As the server does once its models are loaded.
        for name, sampling in SAMPLING.items():
            between, total = milliseconds(gpu, loaded, sampling)
            in_turn, _ = milliseconds(gpu, loaded, sampling, run_ahead_after=0)
            print(f"{name:16}{between:16.2f}{total:10.2f}{in_turn:30.2f}", flush=True)


if __name__ == "__main__":
    main()
