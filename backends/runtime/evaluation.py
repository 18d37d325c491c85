"""Walks a decoder's ops for a runner, and lets each result go after its last use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from backends.models.decoder import Decoder
from backends.models.ops import Op

Rows = TypeVar("Rows")


class Evaluation(Generic[Rows]):
    """`handlers[kind](op, **inputs)` gives an op's rows. The walk stops at the decoder's
    `Select`, which is the runner's own job."""

    def __init__(self, decoder: Decoder, handlers: Mapping[type[Op], Callable[..., Rows]]) -> None:
        self._selection, self._logits = decoder.selection, decoder.logits
        last_reader = {each: op for op in decoder.ops for each in op.inputs.values()}
        steps = [
            (
                op,
                handlers[type(op)],
                {each for each in op.inputs.values() if last_reader[each] is op},
            )
            for op in decoder.ops
            if op is not self._selection
        ]
        split = decoder.ops.index(self._selection)
        self._body, self._head = steps[:split], steps[split:]

    def hidden_states(self) -> Rows:
        return _walk(self._body, {})[self._selection.source]

    def logits(self, selected: Rows) -> Rows:
        return _walk(self._head, {self._selection: selected})[self._logits]


def _walk(
    steps: list[tuple[Op, Callable[..., Rows], set[Op]]], results: dict[Op, Rows]
) -> dict[Op, Rows]:
    for op, handler, finished in steps:
        results[op] = handler(op, **{name: results[each] for name, each in op.inputs.items()})
        for each in finished:
            del results[each]
    return results
