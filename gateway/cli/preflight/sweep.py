"""A whole preflight: the checks before, the waves of runs, the checks after and the report."""

from __future__ import annotations

import contextlib
import logging
import os
import platform
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from backends.contract.errors import StartupError
from backends.contract.version import versions
from backends.runtime.files import find_files
from backends.runtime.options import LocalOptions
from gateway.cli.preflight.evidence import model_hashes, write_checksums, write_json
from gateway.cli.preflight.gpus import GpuState, visible_gpus
from gateway.cli.preflight.plan import SWEPT, Combination, plan_waves
from gateway.cli.preflight.run import Outcome, Run, RunSettings
from gateway.config.loading import PREFIX, flag_fields, load_config

log = logging.getLogger("tidemill.preflight")

# The driver frees a process's memory a moment after it has ended.
_SETTLE_SECONDS = 5
INTERRUPTED = 130


def sweep(
    model: str,
    combinations: Sequence[Combination],
    flags: Mapping[str, Any],
    out: Path,
    timeout: float,
) -> int:
    """Run every combination, write the report, and return the exit status."""
    environment = _environment()
    options = load_config({"model": model, **flags}, environment).backends[0].options
    before = [] if options.device.lower() == "cpu" else visible_gpus()
    busy = [str(gpu) for gpu in before if not gpu.idle]
    if busy:
        raise StartupError(f"not idle: {'; '.join(busy)}. Choose with CUDA_VISIBLE_DEVICES")
    files = find_files(options)
    path = files.adapter or files.weights
    _make_empty(out)
    report: dict[str, Any] = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": model,
        "model_sha256": model_hashes(path),
        "settings": {name: value for name, value in asdict(options).items() if name not in SWEPT},
        "versions": versions() | {"platform": platform.platform()},
        "gpus_before": [asdict(gpu) for gpu in before],
    }
    # Each run gets the files that were found here.
    flags = {name: value for name, value in flags.items() if name != "revision"}
    environment = {
        name: value for name, value in environment.items() if name.upper() != f"{PREFIX}REVISION"
    }
    settings = RunSettings(str(path), tuple(_as_arguments(flags)), environment, timeout, out)
    waves = plan_waves(combinations, [gpu.uuid for gpu in before])
    with _interruptions() as stop:
        outcomes = _run_waves(settings, waves, stop)
        after, problems = _gpus_after() if before else ([], [])
        all_ran = all(outcome.status == "passed" for outcome in outcomes)
        passed = all_ran and not problems and not stop.is_set()
        report["gpus_after"] = [asdict(gpu) for gpu in after]
        report["problems"] = problems
        report["runs"] = [vars(outcome) for outcome in outcomes]
        report["passed"] = passed
        write_json(out / "report.json", report)
        write_checksums(out)
    _print(outcomes, problems)
    if stop.is_set():
        return INTERRUPTED
    return 0 if passed else 1


def _environment() -> dict[str, str]:
    """Return the servers' variables: with the model's settings, and not a deployment's."""
    kept = {(PREFIX + setting.name).upper() for _, setting in flag_fields(LocalOptions)}
    return {
        name: value
        for name, value in os.environ.items()
        if name.upper() in kept or not name.upper().startswith(PREFIX)
    }


def _as_arguments(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list):
            yield from (f"--{flag}={item}" for item in value)
        else:
            yield f"--{flag}={value}"


def _make_empty(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise StartupError(f"{out} is not empty; a report needs a folder of its own")
    except OSError as error:
        raise StartupError(f"cannot write to {out}: {error.strerror}") from error


@contextlib.contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """Give an event that a signal to stop sets, in place of the signal's usual effect."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _run_waves(
    settings: RunSettings, waves: list[list[Combination]], stop: threading.Event
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for wave in waves:
        runs = [Run(settings, combination, stop) for combination in wave]
        outcomes += [run.outcome for run in runs]
        if stop.is_set():
            continue
        log.info("Starting %s", ", ".join(combination.name for combination in wave))
        with ThreadPoolExecutor(len(runs)) as pool:
            futures = [pool.submit(run.perform) for run in runs]
            while wait(futures, 0.1).not_done:
                if stop.is_set():
                    for run in runs:
                        run.send_signal(signal.SIGKILL)
        for future in futures:
            future.result()
    return outcomes


def _gpus_after() -> tuple[list[GpuState], list[str]]:
    """Wait for the GPUs to become idle. Return their states, and any problems."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    try:
        gpus = visible_gpus()
        while not all(gpu.idle for gpu in gpus) and time.monotonic() < deadline:
            time.sleep(0.5)
            gpus = visible_gpus()
    except StartupError as error:
        return [], [str(error)]
    return gpus, [f"not idle afterwards: {gpu}" for gpu in gpus if not gpu.idle]


def _print(outcomes: list[Outcome], problems: list[str]) -> None:
    table = Table("run", "status", "device", "KV tokens", "ready in (s)", box=None)
    for outcome in outcomes:
        cells = (
            outcome.name,
            outcome.status,
            outcome.device,
            outcome.kv_tokens,
            outcome.ready_seconds,
        )
        table.add_row(*("-" if cell is None else str(cell) for cell in cells))
    Console(markup=False).print(table)
    for outcome in outcomes:
        if outcome.error:
            print(f"{outcome.name}: {outcome.error}")
    for problem in problems:
        print(problem)
