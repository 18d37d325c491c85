"""Runs one load after another, with a progress bar."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from backends.contract.errors import StartupError
from gateway.cli.bench.load import Load
from gateway.cli.bench.stream import Sample
from gateway.cli.bench.summary import Result, summarise
from gateway.cli.bench.target import Target
from gateway.cli.bench.workload import Workload


class Sweep:
    def __init__(self, target: Target, workload: Workload) -> None:
        self._target = target
        self._workload = workload
        self._bodies = workload.bodies()

    async def run(self, loads: Sequence[Load], record: Callable[[Result], None]) -> None:
        console = Console(stderr=True)
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        ) as progress:
            await self._warm_up(progress)
            for load in loads:
                record(await self._measure(load, progress))

    async def _warm_up(self, progress: Progress) -> None:
        """Loads a lazy model, caches the shared words, and finds a wrong option at once."""
        bar = progress.add_task("warm-up", total=1)
        sample = await self._send()
        if sample.error:
            raise StartupError(f"{self._target.url}{self._workload.path}: {sample.error}")
        progress.advance(bar)

    async def _measure(self, load: Load, progress: Progress) -> Result:
        bar = progress.add_task(str(load), total=load.requests)
        samples: list[Sample] = []

        async def send(due: float) -> None:
            samples.append(await self._send(due))
            progress.advance(bar)

        await load.apply(send, self._workload.seed)
        return summarise(load, samples)

    async def _send(self, due: float | None = None) -> Sample:
        return await self._target.measure(self._workload.path, next(self._bodies), due)
