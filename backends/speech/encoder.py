"""Encodes windows beside the decoder's steps, into the slots of the cross cache."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import UnavailableError
from backends.models.encoder import EncoderRunner, NamedRows
from backends.runtime.cross_cache import CrossCache
from backends.speech.loudness import TICK_SAMPLES
from backends.speech.samples import Samples
from backends.speech.spectrogram import HOP_SAMPLES, convolution_inputs, log_mel
from scheduler.shares import Shares, share_of

T = TypeVar("T")
POLL_SECONDS = 0.05


class AudioEncoder:
    """Encodes one window at a time, on all of its runner's threads. Requests take turns."""

    def __init__(
        self,
        spectrogram: EncoderRunner,
        runner: EncoderRunner,
        positions: NDArray[np.float32],
        cache: CrossCache,
    ) -> None:
        self.fingerprint = runner.fingerprint
        self.window_ticks = len(positions)
        self._spectrogram = spectrogram
        self._runner = runner
        self._positions = positions
        self._cache = cache
        self._queue = ThreadPoolExecutor(1, "tidemill-audio")
        self._is_closing = False
        # The last is used first, so that a lone client touches little memory.
        self._free_slots = list(range(cache.slots))
        self._shares = Shares(cache.slots)
        self._slots_changed = threading.Condition()

    @contextlib.contextmanager
    def slots(
        self, client: str, wanted: int, raise_if_cancelled: Callable[[], None]
    ) -> Iterator[list[int]]:
        """Hold as many of the `wanted` slots as the client's share allows, and at least one."""
        with self._slots_changed:
            while (count := min(wanted, self._room_for(client))) <= 0:
                self._slots_changed.wait(POLL_SECONDS)
                raise_if_cancelled()
            self._shares.add(client, count)
            slots = [self._free_slots.pop() for _ in range(count)]
        try:
            yield slots
        finally:
            with self._slots_changed:
                self._shares.add(client, -count)
                self._free_slots += reversed(slots)
                self._slots_changed.notify_all()

    def encode(
        self,
        samples: Samples,
        slot: int,
        keep: Callable[[NamedRows], T],
        raise_if_cancelled: Callable[[], None],
    ) -> T:
        """Fill a slot with a window's keys and values. Return what `keep` takes of those."""

        def check() -> None:
            if self._is_closing:
                raise UnavailableError("the model is being unloaded")
            raise_if_cancelled()

        def take_turn() -> T:
            frames = self.window_ticks * TICK_SAMPLES // HOP_SAMPLES
            mel = log_mel(self._spectrogram, samples, frames, check)
            inputs = {**convolution_inputs(mel), "positions": self._positions}
            outputs = self._runner.run(inputs, check)
            self._cache.write(slot, outputs)
            return keep(outputs)

        check()
        return self._queue.submit(take_turn).result()

    def close(self) -> None:
        self._is_closing = True
        # The weights cannot be freed under a run, which stops at its next check.
        self._queue.shutdown()
        self._runner.close()
        self._spectrogram.close()

    def _room_for(self, client: str) -> int:
        held = self._shares.held_by(client)
        held_by_others = self._shares.total - held
        room = share_of(self._shares.capacity, held_by_others, is_shared=True) - held
        # While many are free, a key's short recording need not wait for a batch of its long one.
        has_plenty = self._shares.free > self._shares.capacity // 4
        return max(room, 1) if has_plenty else room
