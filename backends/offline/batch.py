"""Runs any number of requests to their end, without an event loop."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from backends.contract.errors import RequestError, naming_prompt
from backends.contract.output import Delta, join_deltas
from backends.contract.request import GenerationRequest
from backends.local.model import LocalModel
from scheduler import sequence as scheduled


def run_batch(
    model: LocalModel,
    requests: Sequence[GenerationRequest],
    on_finished: Callable[[int, Delta], object] | None = None,
) -> list[list[Delta]]:
    """Return each request's whole choices.

    `on_finished` gets each choice as it ends, with the number of its request.
    """
    results = [[Delta()] * request.choices for request in requests]
    batch = _Batch(model, requests)
    try:
        for number, choice in batch.finished_choices():
            results[number][choice.index] = choice
            if on_finished:
                on_finished(number, choice)
    finally:
        batch.abort()
    return results


@dataclass
class _Choice:
    request_number: int
    index: int
    sequence: scheduled.Sequence
    deltas: list[Delta] = field(default_factory=list)


class _Batch:
    """Keeps a window of the requests' choices in the engine, enough to keep that busy."""

    def __init__(self, model: LocalModel, requests: Sequence[GenerationRequest]) -> None:
        self._model = model
        self._requests = requests
        config = model.loaded.sizes.scheduler
        self._window = min(config.max_waiting, 2 * config.max_num_seqs)
        # Each event comes with the number of its request.
        self._events: queue.SimpleQueue[tuple[int, Delta | RequestError]] = queue.SimpleQueue()
        self._active: dict[tuple[int, int], _Choice] = {}

    def finished_choices(self) -> Iterator[tuple[int, Delta]]:
        """Yield each whole choice as it ends, with the number of its request."""
        self._check_all()
        upcoming = self._all_choices()
        self._fill_window(upcoming)
        while self._active:
            number, event = self._events.get()
            if isinstance(event, RequestError):
                with naming_prompt(number, len(self._requests)):
                    raise event
            choice = self._active[number, event.index]
            choice.deltas.append(event)
            if event.finish_reason:
                del self._active[number, event.index]
                yield number, join_deltas(choice.deltas)
                self._fill_window(upcoming)

    def abort(self) -> None:
        self._model.engine.abort(choice.sequence for choice in self._active.values())

    def _check_all(self) -> None:
        """Refuse a bad prompt far down the list now, and not after hours of work."""
        choices = sum(request.choices for request in self._requests)
        if len(self._requests) > 1 and choices > self._window:
            for number in range(len(self._requests)):
                self._sequences(number)

    def _all_choices(self) -> Iterator[_Choice]:
        for number in range(len(self._requests)):
            for index, sequence in enumerate(self._sequences(number)):
                yield _Choice(number, index, sequence)

    def _sequences(self, number: int) -> list[scheduled.Sequence]:
        with naming_prompt(number, len(self._requests)):
            sink = partial(self._post, number)
            return self._model.builder.sequences(self._requests[number], sink)

    def _post(self, number: int, event: Delta | RequestError) -> None:
        self._events.put((number, event))

    def _fill_window(self, upcoming: Iterator[_Choice]) -> None:
        sequences = []
        for choice in islice(upcoming, self._window - len(self._active)):
            self._active[choice.request_number, choice.index] = choice
            sequences.append(choice.sequence)
        if not sequences:
            return
        if self._model.disk:
            self._model.disk.restore(sequences)
        self._model.submit(sequences)
