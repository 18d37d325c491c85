"""Stops work that another thread does for a caller who has left."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from backends.contract.errors import RequestError


@contextlib.contextmanager
def cancelled_on_leaving() -> Iterator[Callable[[], None]]:
    """Give a check for any thread, which raises once the block has been left."""
    has_left = threading.Event()

    def raise_if_cancelled() -> None:
        if has_left.is_set():
            raise RequestError("the request was cancelled")

    try:
        yield raise_if_cancelled
    finally:
        has_left.set()
