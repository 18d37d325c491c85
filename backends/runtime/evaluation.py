"""Walks a graph's ops for a runner, and lets each result go after its last use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from backends.models.decoder import Decoder
from backends.models.encoder import Encoder
from backends.models.graph import Graph
from backends.models.ops import Input, Op

# However a runner holds the result of an op.
Rows = TypeVar("Rows")
# `handlers[type(op)](op, **inputs)` gives the op's rows.
Handlers: TypeAlias = Mapping[type[Op], Callable[..., Rows]]


@dataclass(frozen=True)
class _Visit(Generic[Rows]):
    op: Op
    handler: Callable[..., Rows]
    # The results that nothing reads after this op.
    finished: list[Op]


class DecoderEvaluation(Generic[Rows]):
    """Evaluates a decoder in two parts. The `Select` between them is the runner's own job."""

    def __init__(self, decoder: Decoder, handlers: Handlers[Rows]) -> None:
        self._decoder = decoder
        split = decoder.ops.index(decoder.selection)
        self._body = _plan(decoder, decoder.ops[:split], handlers)
        self._head = _plan(decoder, decoder.ops[split + 1 :], handlers)

    def hidden_states(self) -> Rows:
        """Evaluate the layers, for every token of the step."""
        return _walk(self._body, {})[self._decoder.selection.source]

    def head(self, selected: Rows) -> Rows:
        """Evaluate what follows the `Select`, and return the logits or the pooled vectors."""
        return _walk(self._head, {self._decoder.selection: selected})[self._decoder.result]


def evaluate_encoder(
    encoder: Encoder, handlers: Handlers[Rows], inputs: Mapping[str, Rows]
) -> dict[str, Rows]:
    """Evaluate an encoder, and return its outputs by name."""
    given: dict[Op, Rows] = {op: inputs[op.name] for op in encoder.ops_of_type(Input)}
    computed = [op for op in encoder.ops if op not in given]
    results = _walk(_plan(encoder, computed, handlers), given)
    return {name: results[op] for name, op in encoder.outputs.items()}


def _plan(graph: Graph, ops: list[Op], handlers: Handlers[Rows]) -> list[_Visit[Rows]]:
    last_reader = {source: op for op in graph.ops for source in op.inputs.values()}
    outputs = set(graph.outputs.values())
    visits = []
    for op in ops:
        sources = set(op.inputs.values()) - outputs
        finished = [source for source in sources if last_reader[source] is op]
        visits.append(_Visit(op, handlers[type(op)], finished))
    return visits


def _walk(visits: list[_Visit[Rows]], results: dict[Op, Rows]) -> dict[Op, Rows]:
    for visit in visits:
        op = visit.op
        # The inputs stay unnamed: a CPU reuses a result's memory once nothing refers to it.
        results[op] = visit.handler(
            op, **{name: results[source] for name, source in op.inputs.items()}
        )
        for source in visit.finished:
            del results[source]
    return results
