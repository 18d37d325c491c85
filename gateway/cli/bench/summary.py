"""From the samples of one load to its figures."""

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
        return Spread(*(round(float(each), 3) for each in figures))


@dataclass(frozen=True)
class Result:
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
    """A failed request takes time, and adds nothing to throughput or to the percentiles."""
    seconds = max(each.ended for each in samples) - min(each.started for each in samples)
    good = [each for each in samples if each.error is None]
    spoke = [each for each in good if each.arrivals]
    estimated = any(each.reported_tokens is None for each in good)
    output_tokens = sum(each.output_tokens for each in good)
    gaps = [after - before for each in spoke for before, after in pairwise(each.arrivals)]
    paces = [
        (each.arrivals[-1] - each.arrivals[0]) / (each.output_tokens - 1)
        for each in spoke
        if each.output_tokens > 1
    ]
    return Result(
        load=load,
        seconds=round(seconds, 6),
        completed=len(good),
        errors=dict(Counter(each.error for each in samples if each.error).most_common()),
        prompt_tokens=None if estimated else sum(each.prompt_tokens or 0 for each in good),
        output_tokens=output_tokens,
        tokens_are_estimated=estimated,
        requests_per_second=round(len(good) / seconds, 4),
        output_tokens_per_second=round(output_tokens / seconds, 4),
        first_token_ms=Spread.in_milliseconds([each.arrivals[0] - each.started for each in spoke]),
        inter_token_ms=Spread.in_milliseconds(gaps),
        per_output_token_ms=Spread.in_milliseconds(paces),
        end_to_end_ms=Spread.in_milliseconds([each.ended - each.started for each in good]),
    )
