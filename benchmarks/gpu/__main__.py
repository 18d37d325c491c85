"""Everything that needs a GPU or many cores, offline and within eight minutes: the GPU tests, the
rates beside transformers and the bandwidth floor, and the CPU's scaling with threads.

Each part is a process that writes its results as they come. One that fails or runs out of time
does not stop the others.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from backends.contract.version import versions
from backends.runtime.machine import usable_cpus

ROOT = Path(__file__).parents[2]
MODELS = "qwen3-4b", "qwen3-4b-q4_k", "qwen3.5-4b"
# The share of the time by which each must have ended. What one does not use is left to the next.
TESTS_END = 0.5
RATES_END = (0.66, 0.75, 0.85)
OFFLINE = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


class Parts:
    """Runs the parts under one limit on time, and notes how each ended."""

    def __init__(self, folder, seconds):
        self.folder = folder
        self._seconds = seconds
        self._started = time.monotonic()
        self.all_passed = True
        folder.mkdir(parents=True, exist_ok=True)
        self.note({"versions": versions(), "cores": usable_cpus()})

    def note(self, facts):
        line = json.dumps(facts)
        print(line, flush=True)
        with (self.folder / "parts.jsonl").open("a") as file:
            print(line, file=file)

    @contextlib.contextmanager
    def running(self, name, arguments, output, until, **environment):
        """Start a part, and on leaving wait for it until the share `until` of the time is over.

        Its errors go to a log beside its `output`.
        """
        path = self.folder / output
        started = time.monotonic()
        with path.open("a") as results, path.with_suffix(".log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | OFFLINE | environment,
                stdin=subprocess.DEVNULL,
                stdout=results,
                stderr=log,
                process_group=0,
            )
        try:
            yield
            left = self._started + until * self._seconds - time.monotonic()
            status = "failed" if process.wait(max(0, left)) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.all_passed &= status == "passed"
        self.note({"part": name, "status": status, "seconds": round(time.monotonic() - started)})

    def run(self, *arguments, **environment):
        with self.running(*arguments, **environment):
            pass


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--seconds", type=float, default=465, help="the limit for all parts")
    parser.add_argument("--tiny", action="store_true", help="shapes for Triton's interpreter")
    parser.add_argument("-k", default="", help="only the tests that match, as for pytest")
    given = parser.parse_args()
    # So that the running part is ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    parts = Parts(given.out.resolve(), given.seconds)
    tiny = ["--tiny"] if given.tiny else []
    models_to_compile = () if given.tiny else MODELS

    tests = "pytest", "-m", "gpu", "-k", given.k, "-v", "--tb=short", "-p", "no:cacheprovider"
    workers = "-p", "xdist.plugin", "-n", min(usable_cpus(), 14), "--dist", "worksteal"
    with contextlib.ExitStack() as together:
        # Kernels compile one after another in a process, so these go on beside the tests.
        for model in models_to_compile:
            compiling = "benchmarks.gpu.rates", model, "--only-compile"
            together.enter_context(
                parts.running(f"compiling {model}", compiling, "rates.log", TESTS_END)
            )
        parts.run("tests", (*tests, *workers), "tests.log", TESTS_END, OMP_NUM_THREADS="1")
    for model, until in zip(MODELS, RATES_END, strict=True):
        parts.run(f"rates of {model}", ("benchmarks.gpu.rates", model, *tiny), "rates.jsonl", until)
    parts.run("CPU scaling", ("benchmarks.gpu.cpu_scaling", *tiny), "scaling.txt", 1)
    return 0 if parts.all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
