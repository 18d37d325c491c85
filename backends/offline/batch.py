"""Runs any number of requests to their end, for a thread or for an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import threading
import uuid
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from backends.contract.errors import RequestError, UnavailableError, naming_prompt
from backends.contract.output import Delta, join_deltas
from backends.contract.request import GenerationRequest
from scheduler import sequence as scheduled

if TYPE_CHECKING:
    from backends.local.model import LocalModel

T = TypeVar("T")
# The number of a request, and all that one of its choices has so far.
Update: TypeAlias = tuple[int, Delta]


def run_batch(model: LocalModel, requests: Sequence[GenerationRequest]) -> list[list[Delta]]:
    """Return each request's whole choices."""
    results = [[Delta()] * request.choices for request in requests]
    for number, choice in Batch(model, requests).updates():
        results[number][choice.index] = choice
    return results


def check_process(owner_pid: int) -> None:
    """Refuse to wait for an engine thread that a fork has left behind."""
    if os.getpid() != owner_pid:
        raise UnavailableError(
            f"this Engine belongs to process {owner_pid}, and cannot be used in a forked child. "
            'Call it from the parent, or make an Engine in a process that "spawn" has started'
        )


@dataclass
class _Choice:
    request_number: int
    index: int
    sequence: scheduled.Sequence
    deltas: list[Delta] = field(default_factory=list)

    def so_far(self) -> Update:
        self.deltas = [join_deltas(self.deltas)]
        return self.request_number, self.deltas[0]


class Batch:
    """Keeps a window of the requests' choices in the engine, enough to keep that busy.

    It gives an update when a choice ends. If it `streams`, it also gives one for each choice that
    has grown since its reader last asked.
    """

    def __init__(
        self, model: LocalModel, requests: Sequence[GenerationRequest], *, streams: bool = False
    ) -> None:
        self._model = model
        self._requests = requests
        self._streams = streams
        self._pid = os.getpid()
        # The scheduler shares its batch slots between ids, so a long batch holds up no other.
        self._id = uuid.uuid4().hex
        config = model.loaded.sizes.scheduler
        self._window = min(config.max_waiting, 2 * config.max_num_seqs)
        # Each event comes with the number of its request.
        self._events: queue.SimpleQueue[tuple[int, Delta | RequestError]] = queue.SimpleQueue()
        self._active: dict[tuple[int, int], _Choice] = {}
        self._is_aborted = False
        # Tells the reader that an update is due.
        self._wake: Callable[[], None]

    def updates(self) -> Generator[Update]:
        """Run the requests, and yield their updates. Closing the generator stops them."""
        check_process(self._pid)
        has_news = threading.Event()
        self._wake = has_news.set
        try:
            upcoming = self._start()
            while self._active:
                has_news.wait()
                has_news.clear()
                for update in self._advance(upcoming):
                    yield update
                    check_process(self._pid)
        finally:
            self._abort()

    async def async_updates(self, shape: Callable[[Update], T]) -> AsyncGenerator[T]:
        """Do the same on an event loop. All work is left to threads, including `shape`."""
        check_process(self._pid)
        has_news = asyncio.Event()
        self._wake = partial(_set_from_thread, asyncio.get_running_loop(), has_news)
        try:
            upcoming = await asyncio.to_thread(self._start)
            while self._active:
                await has_news.wait()
                has_news.clear()
                for shaped in await asyncio.to_thread(list, map(shape, self._advance(upcoming))):
                    yield shaped
                    check_process(self._pid)
        finally:
            self._abort()

    def _start(self) -> Iterator[_Choice]:
        """Submit the first choices, and return the others."""
        self._check_all()
        upcoming = self._all_choices()
        self._fill_window(upcoming)
        return upcoming

    def _advance(self, upcoming: Iterator[_Choice]) -> Iterator[Update]:
        """Yield the updates for the events that have come, and replace the finished choices."""
        grown: dict[tuple[int, int], _Choice] = {}
        for _ in range(self._events.qsize()):
            number, event = self._events.get()
            if isinstance(event, RequestError):
                with naming_prompt(number, len(self._requests)):
                    raise event
            key = (number, event.index)
            choice = self._active[key]
            choice.deltas.append(event)
            if event.finish_reason:
                del self._active[key]
                grown.pop(key, None)
                yield choice.so_far()
            elif self._streams:
                grown[key] = choice
        self._fill_window(upcoming)
        for choice in grown.values():
            yield choice.so_far()

    def _abort(self) -> None:
        self._is_aborted = True
        # In a forked child, the engine's lock may be held by a thread that is not there.
        if os.getpid() == self._pid:
            # A copy, since a cancelled task's thread may still be at work.
            choices = list(self._active.values())
            self._model.engine.abort(choice.sequence for choice in choices)

    def _raise_if_aborted(self) -> None:
        if self._is_aborted:
            raise RequestError("the request was cancelled")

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
        self._raise_if_aborted()
        request = self._requests[number]
        request = request.sent_by(replace(request.sender, request_id=self._id))
        with naming_prompt(number, len(self._requests)):
            sink = partial(self._post, number)
            return self._model.sequences(request, sink, self._raise_if_aborted)

    def _post(self, number: int, event: Delta | RequestError) -> None:
        self._events.put((number, event))
        if self._streams or isinstance(event, RequestError) or event.finish_reason:
            self._wake()

    def _fill_window(self, upcoming: Iterator[_Choice]) -> None:
        choices = list(islice(upcoming, self._window - len(self._active)))
        if not choices:
            return
        sequences = [choice.sequence for choice in choices]
        if self._model.disk:
            self._model.disk.restore(sequences)
        self._model.submit(sequences)
        # Only now, since an abort must not reach the engine before its sequence.
        self._active.update({(choice.request_number, choice.index): choice for choice in choices})
        if self._is_aborted:
            self._abort()


def _set_from_thread(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    if not event.is_set():
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(event.set)
