"""One run of the benchmark, from checked options to files."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console

from backends.contract.errors import StartupError, one_line
from gateway.cli.bench.load import Load
from gateway.cli.bench.report import Report
from gateway.cli.bench.summary import Result
from gateway.cli.bench.sweep import Sweep
from gateway.cli.bench.target import Target
from gateway.cli.bench.workload import Workload

STANDARD_OUTPUT = Path("-")


def run_bench(
    target: Target, workload: Workload, loads: Sequence[Load], json: Path | None, plot: Path | None
) -> None:
    started_at = datetime.now(UTC).isoformat(timespec="seconds")
    results: list[Result] = []

    async def measure() -> None:
        nonlocal workload
        async with aclosing(target):
            workload = replace(workload, model=workload.model or await target.only_model())
            await Sweep(target, workload).run(loads, results.append)

    try:
        asyncio.run(measure())
    finally:
        # After Ctrl-C too: the loads that were finished are worth keeping.
        if results:
            report = Report(str(target.url).rstrip("/"), started_at, workload, results)
            _publish(report, json, plot)
    failed = sum(result.failed for result in results)
    if failed:
        raise StartupError(f"{failed} of {sum(load.requests for load in loads)} requests failed")


def _publish(report: Report, json: Path | None, plot: Path | None) -> None:
    report.show(Console(stderr=json == STANDARD_OUTPUT))
    try:
        if json == STANDARD_OUTPUT:
            print(report.as_json().decode(), end="")
        elif json:
            json.write_bytes(report.as_json())
        if plot:
            from gateway.cli.bench.plot import save_plot

            save_plot(report, plot)
    except OSError as error:
        raise StartupError(f"cannot save the results: {one_line(error)}") from None
