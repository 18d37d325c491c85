"""Runs any number of requests to their end, without an event loop."""

from __future__ import annotations

import queue
from collections.abc import Callable, Sequence
from functools import partial

from backends.contract.errors import RequestError, naming_prompt
from backends.contract.output import Delta, join_deltas
from backends.contract.request import GenerationRequest
from backends.local.choice import Sink
from backends.local.model import LocalModel
from scheduler import sequence as scheduled


def run_batch(
    model: LocalModel,
    requests: Sequence[GenerationRequest],
    on_finished: Callable[[int, Delta], object] = lambda number, choice: None,
) -> list[list[Delta]]:
    """Each request's whole choices. Only a window of them is in the engine at any time.
    `on_finished` gets each choice with the number of its request."""
    config = model.loaded.sizes.scheduler
    window = min(config.max_waiting, 2 * config.max_num_seqs)

    def built(number: int, sink: Sink) -> list[scheduled.Sequence]:
        with naming_prompt(number, len(requests)):
            return model.builder.sequences(requests[number], sink)

    if len(requests) > 1 and sum(request.choices for request in requests) > window:
        # A bad prompt far down the list must not cost the hours of work before it.
        for number in range(len(requests)):
            built(number, lambda _: None)
    events: queue.SimpleQueue[tuple[int, Delta | RequestError]] = queue.SimpleQueue()

    def post(number: int, event: Delta | RequestError) -> None:
        events.put((number, event))

    upcoming = (
        (number, index, sequence)
        for number in range(len(requests))
        for index, sequence in enumerate(built(number, partial(post, number)))
    )
    results = [[Delta()] * request.choices for request in requests]
    active: dict[tuple[int, int], tuple[scheduled.Sequence, list[Delta]]] = {}
    try:
        while True:
            arrivals = []
            while len(active) < window and (following := next(upcoming, None)):
                number, index, sequence = following
                active[number, index] = sequence, []
                arrivals.append(sequence)
            if arrivals:
                if model.disk:
                    model.disk.restore(arrivals)
                model.submit(arrivals)
            if not active:
                return results
            number, event = events.get()
            if isinstance(event, RequestError):
                with naming_prompt(number, len(requests)):
                    raise event
            active[number, event.index][1].append(event)
            if event.finish_reason:
                results[number][event.index] = join_deltas(active.pop((number, event.index))[1])
                on_finished(number, results[number][event.index])
    finally:
        model.engine.abort(sequence for sequence, _ in active.values())
