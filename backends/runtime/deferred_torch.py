"""Keeps transformers from importing torch for a config or a tokenizer.

torch takes over a second to import and at least 200 MB of memory, and our CPU kernels need none of
it. Some modules of transformers import it at once, though only their functions use it.
"""

from __future__ import annotations

import builtins
import importlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, ClassVar

_lock = threading.Lock()


class _StandIn(ModuleType):
    """Imports the real torch when one of its names is first used."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch"), name)


class _ActivationsStandIn(ModuleType):
    # With an empty table, the validators check no names, as where torch is not installed.
    ACT2FN: ClassVar[dict[str, Any]] = {}


@contextmanager
def torch_deferred() -> Iterator[None]:
    """Within this block, a plain `import torch` in transformers gives a stand-in.

    That never enters `sys.modules`: there, `import torch.distributed` would run twice and abort.
    """

    def deferring_import(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        importer = str(globals.get("__name__")) if globals else ""
        is_plain = name == "torch" and not fromlist and not level
        if is_plain and importer.startswith("transformers.") and "torch" not in sys.modules:
            return _StandIn("torch")
        # Llama's config imports these validators.
        if name == "activations" and importer == "transformers.utils.type_validators":
            return _ActivationsStandIn(name)
        return real_import(name, globals, locals, fromlist, level)

    with _lock:
        real_import = builtins.__import__
        builtins.__import__ = deferring_import
        try:
            yield
        finally:
            builtins.__import__ = real_import
