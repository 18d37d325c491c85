"""Replays a baseline under other loads and settings, and measures any difference."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from backends.local.model import LocalModel, load_model
from backends.offline.batch import run_batch
from backends.offline.verify.baseline import Baseline, Outcome
from backends.runtime.options import LocalOptions


class Trial(NamedTuple):
    """The settings of one replay. With `warm`, the prefix cache already has the prompts."""

    concurrency: int
    logits_chunk: int
    budget: int
    warm: bool


TRIALS = (
    Trial(1, 128, 512, False),
    Trial(1, 3, 17, True),
    Trial(8, 1, 64, False),
    Trial(8, 256, 2048, True),
    Trial(8, 16, 17, False),
    Trial(16, 2, 512, True),
    Trial(16, 128, 64, False),
    Trial(32, 3, 2048, False),
    Trial(32, 16, 512, True),
    Trial(32, 256, 64, True),
    Trial(128, 256, 8192, False),
    Trial(128, 128, 2048, True),
)


@dataclass
class Report:
    """How one trial's results differ from the baseline."""

    trial: Trial
    fingerprint: str
    differences: list[float] = field(default_factory=list)
    # Replies with other tokens, or other alternatives, than the baseline's.
    changed: int = 0

    @property
    def largest(self) -> float:
        if not self.differences or any(map(math.isnan, self.differences)):
            return math.nan
        return max(self.differences)

    @property
    def mean(self) -> float:
        return sum(self.differences) / len(self.differences) if self.differences else math.nan

    @property
    def passed(self) -> bool:
        return self.largest == 0 and not self.changed

    def compare(self, expected: Outcome, got: Outcome, *, scored: bool) -> None:
        if (
            got.tokens != expected.tokens
            or (scored and got.ids != expected.ids)
            or (scored and list(map(len, got.logprobs)) != list(map(len, expected.logprobs)))
        ):
            self.changed += 1
        for old_row, new_row in zip(expected.logprobs, got.logprobs, strict=False):
            self.differences += [abs(old - new) for old, new in zip(old_row, new_row, strict=False)]


def check(baseline: Baseline, overrides: Mapping[str, Any], seed: int = 0) -> Iterator[Report]:
    """Load the model for each trial, replay the baseline, and yield the report."""
    rng = random.Random(seed)
    if "model" in overrides:
        overrides = {"revision": None, **overrides}
    for trial in TRIALS:
        settings = {
            "max_num_seqs": trial.concurrency,
            "logits_chunk_size": trial.logits_chunk,
            "max_num_batched_tokens": trial.budget,
            "skip_tokenizer_init": True,
        }
        options = LocalOptions(**{**baseline.options, **overrides, **settings})
        with closing(load_model(options)) as model:
            yield _replay(model, baseline, trial, rng)


def _replay(model: LocalModel, baseline: Baseline, trial: Trial, rng: random.Random) -> Report:
    report = Report(trial, model.info.fingerprint or "")
    samples = baseline.samples
    if not samples:
        return report
    if trial.warm:
        run_batch(model, [sample.request(scored=False) for sample in samples])
    # Samples repeat if there are too few to fill the batch.
    order = [index % len(samples) for index in range(max(len(samples), trial.concurrency))]
    rng.shuffle(order)
    requests = []
    for place, index in enumerate(order):
        # A salt of its own keeps a request from the prefix cache.
        salt = "" if trial.warm else str(place)
        requests.append(samples[index].request(scored=place % 2 == 0, salt=salt))
    for index, request, [choice] in zip(order, requests, run_batch(model, requests), strict=True):
        scored = request.logprobs is not None
        report.compare(baseline.outcomes[index], Outcome.of(choice), scored=scored)
    return report
