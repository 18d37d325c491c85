"""Plots throughput against latency. Needs the `plot` extra."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from gateway.cli.bench.report import Report
from gateway.cli.bench.summary import Result, Spread

_SWEEPS = (("concurrency", "Concurrency", "#0b7a85", "o"), ("rate", "Arrival rate", "#c2570c", "s"))
# Events that arrive together are 0 ms apart, which a logarithmic axis cannot show.
_FLOOR_MS = 0.1


def save_plot(report: Report, path: Path) -> None:
    figure = Figure(figsize=(11, 4.6), dpi=130, layout="constrained")
    figure.suptitle(f"{report.workload.model} at {report.url}", parse_math=False)
    left, right = figure.subplots(1, 2)
    _panel(left, "Time to first token (ms)", report.results, lambda result: result.first_token_ms)
    _panel(right, "Inter-token time (ms)", report.results, lambda result: result.inter_token_ms)
    handles, labels = left.get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)


def _panel(
    axes: Axes, title: str, results: Sequence[Result], latency: Callable[[Result], Spread | None]
) -> None:
    for kind, name, colour, marker in _SWEEPS:
        points = []
        for result in sorted(results, key=lambda result: result.load.level):
            spread = latency(result)
            if spread and result.load.kind == kind:
                points.append((result, spread))
        if not points:
            continue
        speeds = [result.output_tokens_per_second for result, _ in points]
        medians = [max(spread.p50, _FLOOR_MS) for _, spread in points]
        tails = [max(spread.p99, _FLOOR_MS) for _, spread in points]
        axes.plot(speeds, medians, color=colour, marker=marker, label=f"{name}, median")
        axes.plot(speeds, tails, ":", color=colour, marker=marker, mfc="w", label=f"{name}, p99")
        for (result, _), speed, median in zip(points, speeds, medians, strict=True):
            label = f"{result.load}, {result.failed} failed" if result.failed else str(result.load)
            axes.annotate(
                label,
                (speed, median),
                (6, -9),
                textcoords="offset points",
                fontsize=8,
                color=colour,
            )
    # Latency spans orders of magnitude between an idle and a saturated server.
    axes.set(xlabel="Output tokens a second", ylabel=title, yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    low, high = axes.get_ylim()
    axes.set(xlim=(0, axes.get_xlim()[1] * 1.1), ylim=(low / 1.6, high * 1.6))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
