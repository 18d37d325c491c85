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
from gateway.cli.preflight.run import Launch, Outcome, Run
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
    """Returns the exit status."""
    environment = _environment()
    options = load_config({"model": model, **flags}, environment).backends[0].options
    before = [] if options.device.lower() == "cpu" else visible_gpus()
    if busy := [str(gpu) for gpu in before if not gpu.idle]:
        raise StartupError(f"not idle: {'; '.join(busy)}. Choose with CUDA_VISIBLE_DEVICES")
    files = find_files(options)
    path = files.adapter or files.weights
    _make_empty(out)
    report: dict[str, Any] = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": model,
        "model_sha256": model_hashes(path),
        "settings": {k: v for k, v in asdict(options).items() if k not in SWEPT},
        "versions": versions() | {"platform": platform.platform()},
        "gpus_before": [asdict(gpu) for gpu in before],
    }
    # Each run gets the files that were found here.
    flags = {name: value for name, value in flags.items() if name != "revision"}
    environment = {k: v for k, v in environment.items() if k.upper() != f"{PREFIX}REVISION"}
    launch = Launch(str(path), tuple(_as_arguments(flags)), environment, timeout, out)
    with _interruptions() as stop:
        outcomes = _run_waves(launch, plan_waves(combinations, [gpu.uuid for gpu in before]), stop)
        after, problems = _gpus_after() if before else ([], [])
        passed = not (problems or stop.is_set()) and all(o.status == "passed" for o in outcomes)
        report |= {"gpus_after": [asdict(gpu) for gpu in after], "problems": problems}
        report |= {"runs": [vars(each) for each in outcomes], "passed": passed}
        write_json(out / "report.json", report)
        write_checksums(out)
    _print(outcomes, problems)
    return INTERRUPTED if stop.is_set() else int(not passed)


def _environment() -> dict[str, str]:
    """The model's settings carry over; those of a deployment, such as its keys, do not."""
    kept = {(PREFIX + each.name).upper() for _, each in flag_fields(LocalOptions)}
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
        else:
            yield from (f"--{flag}={v}" for v in (value if isinstance(value, list) else [value]))


def _make_empty(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise StartupError(f"{out} is not empty; a report needs a folder of its own")
    except OSError as error:
        raise StartupError(f"cannot write to {out}: {error.strerror}") from error


@contextlib.contextmanager
def _interruptions() -> Iterator[threading.Event]:
    stop, numbers = threading.Event(), (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _run_waves(
    launch: Launch, waves: list[list[Combination]], stop: threading.Event
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for wave in waves:
        runs = [Run(launch, combination, stop) for combination in wave]
        outcomes += [run.outcome for run in runs]
        if stop.is_set():
            continue
        log.info("Starting %s", ", ".join(combination.name for combination in wave))
        with ThreadPoolExecutor(len(runs)) as pool:
            futures = [pool.submit(run.perform) for run in runs]
            while wait(futures, 0.1).not_done:
                for run in runs if stop.is_set() else ():
                    run.send_signal(signal.SIGKILL)
        for future in futures:
            future.result()
    return outcomes


def _gpus_after() -> tuple[list[GpuState], list[str]]:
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
    for each in outcomes:
        cells = each.name, each.status, each.device, each.kv_tokens, each.ready_seconds
        table.add_row(*("-" if cell is None else str(cell) for cell in cells))
    Console(markup=False).print(table)
    for line in [*(f"{each.name}: {each.error}" for each in outcomes if each.error), *problems]:
        print(line)
