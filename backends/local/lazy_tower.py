"""Loads a vision tower at the first picture, so that text alone takes no memory for it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from backends.contract.errors import StartupError, UnavailableError
from backends.contract.memory import MemoryPlan, ModelPart, NoRoomError
from backends.contract.sizes import format_size
from backends.devices.encoders import EncoderPlacement
from backends.models.encoder import EncoderRunner, NamedRows
from backends.runtime.ledger import LEDGER
from backends.runtime.machine import return_free_memory
from backends.runtime.options import LocalOptions
from backends.weights.open_files import FileChangedError

log = logging.getLogger("tidemill.model")

_POLL_SECONDS = 0.1


class LazyRunner:
    """An encoder that its first run loads. Only the tower's own thread may run it.

    `parts` are its weights and the cache of features, of which `unused_cache_bytes` are empty.
    """

    def __init__(
        self,
        placement: EncoderPlacement,
        parts: Sequence[ModelPart],
        unused_cache_bytes: Callable[[], int],
    ) -> None:
        self.fingerprint = placement.fingerprint
        self._placement = placement
        self._plan = MemoryPlan(tuple(replace(part, is_deferred=False) for part in parts))
        self._unused_cache_bytes = unused_cache_bytes
        self._runner: EncoderRunner | None = None

    def run(self, inputs: NamedRows, raise_if_cancelled: Callable[[], None]) -> NamedRows:
        if self._runner is None:
            self._runner = self._load(raise_if_cancelled)
        return self._runner.run(inputs, raise_if_cancelled)

    def close(self) -> None:
        if self._runner:
            self._runner.close()
        LEDGER.release(self)

    def _load(self, raise_if_cancelled: Callable[[], None]) -> EncoderRunner:
        size = _ledger_bytes(self._plan.parts)
        self._book(size, raise_if_cancelled)
        log.info("Loading the vision tower, for the first picture")
        with ExitStack() as on_failure:
            on_failure.callback(LEDGER.release, self)
            try:
                runner = self._placement.load()
            except FileChangedError as error:
                cause = "the model's files have changed since it was loaded; load it again"
                raise UnavailableError(f"the vision tower cannot be read: {cause}") from error
            except StartupError as error:
                log.error("Cannot load the vision tower: %s", error)
                raise UnavailableError("the vision tower cannot be loaded") from error
            on_failure.pop_all()
        LEDGER.book(self, size, self._unused_cache_bytes)
        return_free_memory()
        return runner

    def _book(self, size: int, raise_if_cancelled: Callable[[], None]) -> None:
        while not LEDGER.allotting.acquire(timeout=_POLL_SECONDS):
            raise_if_cancelled()
        try:
            if cause := why_no_room(self._plan.parts):
                raise NoRoomError(f"there is no room for pictures: {cause}", self._plan)
            LEDGER.book(self, size, untouched=lambda: size)
        finally:
            LEDGER.allotting.release()


def why_no_room(parts: Sequence[ModelPart]) -> str | None:
    """Say what memory a tower's parts would lack if they were loaded now."""
    for memory in dict.fromkeys(part.memory for part in parts):
        own = [part for part in parts if part.memory == memory]
        free = memory.free()
        if sum(part.size for part in own) > free:
            needs = " and ".join(f"{format_size(part.size)} for the {part.name}" for part in own)
            return f"they need {needs}, and {format_size(free)} of {memory.name} is free"
    return None


@contextmanager
def leaving_room_for_tower(plan: MemoryPlan, options: LocalOptions) -> Iterator[None]:
    """Keep a KV cache that is sized in the block from taking all that a tower would need."""
    size = _bytes_to_leave(plan, options)
    LEDGER.book(plan, size, untouched=lambda: size)
    try:
        yield
    finally:
        LEDGER.release(plan)


def _bytes_to_leave(plan: MemoryPlan, options: LocalOptions) -> int:
    """Return the tower's bytes, or 0 if the cache leaves that much anyway or cannot spare it."""
    new = [part for part in plan.parts if not part.is_loaded]
    tower = _ledger_bytes([part for part in new if part.is_deferred])
    whole_context = _ledger_bytes([part for part in new if part.can_shrink])
    spare = LEDGER.free() - (_ledger_bytes(new) - tower - whole_context)
    # A cache takes at most three quarters.
    if not whole_context or tower <= spare // 4:
        return 0
    if tower + whole_context <= spare:
        return tower
    return tower if tower <= spare // 2 and not options.max_model_len else 0


def _ledger_bytes(parts: Sequence[ModelPart]) -> int:
    return sum(part.size for part in parts if part.memory is LEDGER)
