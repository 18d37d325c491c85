"""The results as a table and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import orjson
from rich import box
from rich.console import Console
from rich.table import Table

from gateway.cli.bench.summary import Result, Spread
from gateway.cli.bench.workload import Workload

_MOST_ERRORS = 3
_TIMES = ("First token", "Inter-token")


@dataclass(frozen=True)
class Report:
    url: str
    started_at: str
    workload: Workload
    results: list[Result]

    def as_json(self) -> bytes:
        return orjson.dumps(self, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)

    def show(self, console: Console) -> None:
        def line(text: str) -> None:
            console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)

        line(f"{self.workload.model} at {self.url}")
        console.print(self._table())
        for note in self._notes():
            line(note)

    def _table(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        table.add_column("Load", no_wrap=True)
        percentiles = [f"{name}, ms\n{_row('p50', 'p90', 'p99')}" for name in _TIMES]
        for heading in ("Done", "Req/s", "Output\ntok/s", *percentiles):
            table.add_column(heading, justify="right", overflow="fold")
        for result in self.results:
            table.add_row(
                str(result.load),
                f"{result.completed}/{result.load.requests}",
                f"{result.requests_per_second:.2f}",
                f"{result.output_tokens_per_second:.1f}",
                _percentiles(result.first_token_ms),
                _percentiles(result.inter_token_ms),
            )
        return table

    def _notes(self) -> Iterator[str]:
        completed = sum(result.completed for result in self.results)
        if completed:
            output = sum(result.output_tokens for result in self.results) / completed
            if any(result.tokens_are_estimated for result in self.results):
                yield f"The server reports no usage: events count as tokens, {output:.0f} a reply."
            else:
                prompt = sum(result.prompt_tokens or 0 for result in self.results) / completed
                yield f"A request averaged {prompt:.0f} prompt and {output:.0f} output tokens."
        for result in self.results:
            for error, count in list(result.errors.items())[:_MOST_ERRORS]:
                yield f"{result.load}: {count} failed: {error}"


def _row(*cells: str) -> str:
    return " ".join(cell.rjust(5) for cell in cells)


def _percentiles(spread: Spread | None) -> str:
    if spread is None:
        return _row("-", "-", "-")
    values = (spread.p50, spread.p90, spread.p99)
    cells = [f"{value:.1f}" if value < 100 else f"{value:.0f}" for value in values]
    return _row(*cells)
