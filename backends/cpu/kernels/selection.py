"""The k largest logits of a row, best first; ties go to the lower token id."""

from __future__ import annotations

import math
from typing import Any

from backends.cpu.kernels.jit import helper, inlined_helper
from backends.cpu.kernels.memory import float32s, int32s
from backends.cpu.kernels.scans import next_vector_above
from backends.cpu.kernels.vector import ROW_LANES


@helper
def _worse(logits: Any, left: int, right: int) -> bool:
    return bool(logits[left] < logits[right] or (logits[left] == logits[right] and left > right))


@helper
def _sift_down(logits: Any, heap: Any, size: int, node: int) -> None:
    """Restore a heap whose root is its worst token."""
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size and _worse(logits, heap[child + 1], heap[child]):
            child += 1
        if not _worse(logits, heap[child], heap[node]):
            return
        heap[node], heap[child] = heap[child], heap[node]
        node = child


@helper
def _start_heap(logits: Any, heap: Any, size: int) -> None:
    for token in range(size):
        heap[token] = token
    for node in range(size // 2, -1, -1):
        _sift_down(logits, heap, size, node)


@helper
def _offer_vector(logits: Any, heap: Any, size: int, start: int) -> None:
    """Let each of one vector's tokens replace the heap's worst, if it is better."""
    for token in range(max(start, size), start + ROW_LANES):
        if logits[token] > logits[heap[0]]:
            heap[0] = token
            _sift_down(logits, heap, size, 0)


@helper
def _sort_heap(logits: Any, heap: Any, size: int) -> None:
    for last in range(size - 1, 0, -1):
        heap[0], heap[last] = heap[last], heap[0]
        _sift_down(logits, heap, last, 0)


@inlined_helper
def select_top(tag: str, row: int, count: int, k: int, output: int) -> None:
    """Write the ids of the `k` largest logits to `output`."""
    logits = float32s(row)
    heap = int32s(output)
    _start_heap(logits, heap, k)
    start = next_vector_above(tag, row, 0, count, -math.inf)
    while start < count:
        _offer_vector(logits, heap, k, start)
        start = next_vector_above(tag, row, start + ROW_LANES, count, logits[heap[0]])
    _sort_heap(logits, heap, k)
