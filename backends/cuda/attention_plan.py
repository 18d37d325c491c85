"""Cuts a step's attention into work items, so that no program has much more than the others.

A span is a few consecutive tokens of one slice. A work item is one span, with some of the splits
of positions that it attends to. It leaves a partial result, an entry, for each of its tokens.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from triton import next_power_of_2

from backends.cuda.kernels.attention import SPLIT
from backends.models.ops import Attention

Integers: TypeAlias = NDArray[np.int64]
# Entries that a step may have beyond one for each row.
SPARE_ENTRIES = 8192
_SPLIT = int(SPLIT.value)
# A later item costs an entry for each token, so a span of many tokens prefers a long first item.
_SPLITS_FOR_A_TOKEN = 4
# Their sums of a latent must fit one program's registers.
_MOST_HEADS_ON_A_LATENT = 16


def head_groups(layer: Attention) -> int:
    """Return how many tasks share a token's heads: one for each KV head, or more for a latent."""
    if not layer.latent_dim:
        return layer.kv_heads
    sizes = range(1, _MOST_HEADS_ON_A_LATENT + 1)
    return layer.heads // max(size for size in sizes if layer.heads % size == 0)


def query_tile(layer: Attention) -> int:
    """Return how many query heads, of consecutive tokens, one task takes."""
    least = 64 if layer.head_dim <= 256 else 16
    group = layer.heads // head_groups(layer)
    return max(least, int(next_power_of_2(group)))


def expand_counts(counts: Integers) -> tuple[Integers, Integers]:
    """Number the things that are counted: [2, 3] gives [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    count_indices = np.repeat(np.arange(len(counts)), counts)
    return count_indices, np.arange(len(count_indices)) - _starts_of(counts)[count_indices]


def _starts_of(lengths: Integers) -> Integers:
    return np.cumsum(lengths) - lengths


@dataclass(frozen=True)
class AttentionShape:
    """Layers that agree in these have the same work items."""

    span_tokens: int
    kv_heads: int
    window: int
    causal: bool
    table_index: int
    sees_whole_runs: bool = False

    def plan(
        self,
        starts: Integers,
        ends: Integers,
        tables: Integers,
        programs: int,
        run_lasts: NDArray[np.int32] | None = None,
    ) -> tuple[Integers, Integers]:
        """Return the work items as [item, field], and the number of entries of each row.

        `starts`, `ends` and `tables` have each slice's positions, and where its block table lies.
        `run_lasts` has the last position of each row's whole run.
        """
        # From here on, each array has a value for each span.
        span_counts = (ends - starts + self.span_tokens - 1) // self.span_tokens
        slices, span_numbers = expand_counts(span_counts)
        positions = starts[slices] + span_numbers * self.span_tokens
        tokens = np.minimum(self.span_tokens, ends[slices] - positions)
        oldest = np.maximum(0, positions + 1 - self.window)
        ahead = 0 if self.causal else self.window - 1
        stops = np.minimum(positions + tokens + ahead, ends[slices])
        if self.sees_whole_runs and run_lasts is not None:
            stops = run_lasts[np.cumsum(tokens) - 1].astype(np.int64) + 1
        first_splits = oldest // _SPLIT
        splits = (stops + _SPLIT - 1) // _SPLIT - first_splits
        leading_splits = self._splits_of_first_items(splits, tokens, programs)
        item_counts = 1 + splits - leading_splits

        # And from here on, for each item.
        spans, item_numbers = expand_counts(item_counts)
        end_splits = (first_splits + leading_splits)[spans] + item_numbers
        begins = np.where(item_numbers > 0, (end_splits - 1) * _SPLIT, oldest[spans])
        item_ends = np.minimum(end_splits * _SPLIT, stops[spans])
        # In the order of `kernels.attention`'s fields.
        fields = [
            _starts_of(tokens)[spans],
            tokens[spans],
            positions[spans],
            tables[slices[spans]],
            begins,
            item_ends,
            _starts_of(tokens * item_counts)[spans] + item_numbers,
            item_counts[spans],
        ]
        # The longest go first, and so to different programs.
        order = np.argsort(begins - item_ends, kind="stable")
        return np.stack(fields, 1)[order], np.repeat(item_counts, tokens)

    def _splits_of_first_items(self, splits: Integers, tokens: Integers, programs: int) -> Integers:
        """Return how many splits each span's first item takes. Each later item takes one."""
        splits_per_program = max(1, int(splits.sum()) * self.kv_heads // programs)
        leading = np.minimum(splits, np.minimum(splits_per_program, _SPLITS_FOR_A_TOKEN * tokens))
        while tokens @ (splits - leading) > SPARE_ENTRIES:
            leading = np.minimum(splits, 2 * leading)
        return leading
