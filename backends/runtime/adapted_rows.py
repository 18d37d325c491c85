"""Finds the rows of a step that have an adapter."""

from __future__ import annotations

from collections import defaultdict

from backends.weights.lora.factors import PackedAdapter
from scheduler.step import Slice


def rows_by_adapter(step: list[Slice]) -> dict[PackedAdapter, list[int]]:
    rows = defaultdict[PackedAdapter, list[int]](list)
    first = 0
    for slice_ in step:
        end = first + slice_.end - slice_.start
        if adapter := slice_.context.adapter:
            rows[adapter] += range(first, end)
        first = end
    return rows
