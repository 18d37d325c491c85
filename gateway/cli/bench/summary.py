"""Computes the figures of one load from its samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gateway.cli.bench.load import Load
from gateway.cli.bench.stream import Sample


@dataclass(frozen=True)
class Spread:
    """The distribution of a latency."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @staticmethod
    def in_milliseconds(seconds: Sequence[float]) -> Spread | None:
        if not seconds:
            return None
        values = np.array(seconds) * 1000
        figures = (values.mean(), *np.percentile(values, [50, 90, 99, 100]))
        return Spread(*(round(float(figure), 3) for figure in figures))


@dataclass(frozen=True)
class Result:
    """The figures of one load."""

    load: Load
    seconds: float
    completed: int
    errors: dict[str, int]
    prompt_tokens: int | None
    output_tokens: int
    tokens_are_estimated: bool
    requests_per_second: float
    output_tokens_per_second: float
    first_token_ms: Spread | None
    inter_token_ms: Spread | None
    per_output_token_ms: Spread | None
    end_to_end_ms: Spread | None

    @property
    def failed(self) -> int:
        return self.load.requests - self.completed


def summarise(load: Load, samples: Sequence[Sample]) -> Result:
    """Compute a load's figures. A failed request takes time, and adds nothing else to them."""
    seconds = max(sample.ended for sample in samples) - min(sample.started for sample in samples)
    completed = [sample for sample in samples if sample.error is None]
    with_output = [sample for sample in completed if sample.arrivals]
    estimated = any(sample.reported_tokens is None for sample in completed)
    output_tokens = sum(sample.output_tokens for sample in completed)
    gaps = [after - before for sample in with_output for before, after in pairwise(sample.arrivals)]
    token_seconds = [
        (sample.arrivals[-1] - sample.arrivals[0]) / (sample.output_tokens - 1)
        for sample in with_output
        if sample.output_tokens > 1
    ]
    first_token_seconds = [sample.arrivals[0] - sample.started for sample in with_output]
    total_seconds = [sample.ended - sample.started for sample in completed]
    errors = Counter(sample.error for sample in samples if sample.error)
    prompt_tokens = sum(sample.prompt_tokens or 0 for sample in completed)
    return Result(
        load=load,
        seconds=round(seconds, 6),
        completed=len(completed),
        errors=dict(errors.most_common()),
        prompt_tokens=None if estimated else prompt_tokens,
        output_tokens=output_tokens,
        tokens_are_estimated=estimated,
        requests_per_second=round(len(completed) / seconds, 4),
        output_tokens_per_second=round(output_tokens / seconds, 4),
        first_token_ms=Spread.in_milliseconds(first_token_seconds),
        inter_token_ms=Spread.in_milliseconds(gaps),
        per_output_token_ms=Spread.in_milliseconds(token_seconds),
        end_to_end_ms=Spread.in_milliseconds(total_seconds),
    )
