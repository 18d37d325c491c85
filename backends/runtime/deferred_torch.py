"""Keeps transformers from importing torch for a config or a tokenizer.

torch takes over a second to import and at least 200 MB of memory, and our CPU kernels need none of
it. Some modules of transformers import it at once, though only their functions use it.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_lock = threading.Lock()


class _StandIn(ModuleType):
    """Imports the real torch when one of its names is first used."""

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module("torch"), name)

    def withdraw(self) -> None:
        with _lock:
            if sys.modules.get("torch") is self:
                del sys.modules["torch"]


@contextmanager
def torch_deferred() -> Iterator[None]:
    """Within this block, `import torch` gives a stand-in, unless torch is imported already."""
    stand_in = _StandIn("torch")
    stand_in.__spec__ = importlib.util.find_spec("torch")
    if stand_in.__spec__:
        sys.modules.setdefault("torch", stand_in)
    try:
        yield
    finally:
        stand_in.withdraw()
