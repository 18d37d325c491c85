"""Shares a step's attention out, so that no program has much more of it than the others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.cuda.kernels.attention import SPLIT
from backends.models.ops import Attention

Integers: TypeAlias = NDArray[np.int64]
# Partial results that a step may have beyond one for each row.
SPARE_ENTRIES = 8192
_SPLIT = int(SPLIT.value)
# A later share costs a partial result for each token, so spans of many tokens prefer a long first.
_SPLITS_FOR_A_TOKEN = 4


def query_tile(layer: Attention) -> int:
    """The query heads, of consecutive tokens, that one task takes."""
    least = 64 if layer.head_dim <= 256 else 16
    return max(least, 1 << (layer.heads // layer.kv_heads - 1).bit_length())


def each_of(counts: Integers) -> tuple[Integers, Integers]:
    """For each of all the counted items: which count it belongs to, and its place there."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


@dataclass(frozen=True)
class Sharing:
    """Layers that agree in these have the same shares."""

    span_tokens: int
    kv_heads: int
    window: int
    causal: bool
    table_index: int

    def plan(
        self, starts: Integers, ends: Integers, tables: Integers, programs: int
    ) -> tuple[Integers, Integers]:
        """From each slice's positions and table, to the shares that `attend` takes, as
        [share, field], and the number of partial results that each row will have."""
        piece, index = each_of(-((starts - ends) // self.span_tokens))
        positions = starts[piece] + index * self.span_tokens
        tokens = np.minimum(self.span_tokens, ends[piece] - positions)
        begins = np.maximum(0, positions + 1 - self.window)
        stops = positions + tokens if self.causal else ends[piece]
        first_splits = begins // _SPLIT
        splits = -(-stops // _SPLIT) - first_splits
        fair = max(1, int(splits.sum()) * self.kv_heads // programs)
        leads = np.minimum(splits, np.minimum(fair, _SPLITS_FOR_A_TOKEN * tokens))
        while tokens @ (splits - leads) > SPARE_ENTRIES:
            leads = np.minimum(splits, 2 * leads)

        counts = 1 + splits - leads
        span, index = each_of(counts)
        after = (first_splits + leads)[span] + index
        begin = np.where(index > 0, (after - 1) * _SPLIT, begins[span])
        end = np.minimum(after * _SPLIT, stops[span])
        rows, entries = np.cumsum(tokens) - tokens, np.cumsum(tokens * counts) - tokens * counts
        where = rows[span], tokens[span], positions[span], tables[piece[span]]
        shares = np.stack([*where, begin, end, entries[span] + index, counts[span]], 1)
        # The longest go first, and so to different programs.
        return shares[np.argsort(begin - end, kind="stable")], np.repeat(counts, tokens)
