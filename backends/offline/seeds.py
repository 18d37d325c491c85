"""Gives seeds to the requests of `Engine`'s calls, in the order of those calls."""

from __future__ import annotations

import random
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from backends.contract.request import GenerationRequest
from backends.offline.arguments import Work


class Seeds:
    """A series of seeds, in which a call takes its place at once and draws later.

    Reading many prompts is too slow for an event loop, and threads do not finish in order.
    """

    def __init__(self, random_seed: int | None) -> None:
        self._random = random.Random(random_seed)
        self._line: deque[tuple[Callable[[], Work], Future[Work]]] = deque()
        self._drawing = threading.Lock()

    def reserve(self, read: Callable[[], Work]) -> Callable[[], Work]:
        """Take the next place. Return a function for any thread, which reads and seeds the work."""
        seeded: Future[Work] = Future()
        self._line.append((read, seeded))
        return partial(self._draw_up_to, seeded)

    def _draw_up_to(self, wanted: Future[Work]) -> Work:
        """Serve the calls ahead too, so that even a cancelled one uses up its seeds."""
        with self._drawing:
            while not wanted.done():
                read, seeded = self._line[0]
                try:
                    work = read()
                    requests = [self._seeded(request) for request in work.requests]
                    seeded.set_result(replace(work, requests=requests))
                except Exception as error:
                    seeded.set_exception(error)
                finally:
                    # After Ctrl-C, another thread may still want it.
                    if seeded.done():
                        self._line.popleft()
        return wanted.result()

    def _seeded(self, request: GenerationRequest) -> GenerationRequest:
        if request.sampling.seed is not None or request.fallback_seed is not None:
            return request
        sampling = replace(request.sampling, seed=self._random.getrandbits(63))
        return replace(request, sampling=sampling)
