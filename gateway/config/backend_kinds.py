"""Finds the class behind a backend kind's name."""

from __future__ import annotations

from importlib.metadata import EntryPoint, entry_points

from backends.contract.backend import Backend
from backends.contract.errors import StartupError, one_line

GROUP = "tidemill.backends"
_BUILT_IN = {
    "auto": "backends.local.backend:LocalBackend",
    "cpu": "backends.local.backend:CpuBackend",
    "cuda": "backends.local.backend:CudaBackend",
    "transformers": "backends.local.backend:TransformersBackend",
    "upstream": "backends.upstream.backend:UpstreamBackend",
}


def backend_class(kind: str) -> type[Backend]:
    """Return the class of a built-in kind, or of one that a plugin has registered."""
    known = {point.name.lower(): point for point in entry_points(group=GROUP)}
    known |= {name: EntryPoint(name, target, GROUP) for name, target in _BUILT_IN.items()}
    point = known.get(kind.lower())
    if point is None:
        raise StartupError(f"unknown backend kind {kind!r}; choose from {', '.join(sorted(known))}")
    try:
        loaded = point.load()
    except Exception as error:
        raise StartupError(
            f"the backend kind {kind!r} failed to load: {one_line(error)}"
        ) from error
    if not (isinstance(loaded, type) and issubclass(loaded, Backend)):
        raise StartupError(f"the backend kind {kind!r} is not a subclass of tidemill.Backend")
    return loaded
