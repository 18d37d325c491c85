"""The field `keep_alive`."""

from __future__ import annotations

from backends.contract.durations import parse_keep_alive
from backends.contract.errors import RequestError


def keep_seconds(keep_alive: float | str | None) -> float | None:
    """Return how long the client wants the model to stay loaded, if it says."""
    if keep_alive is None:
        return None
    try:
        return parse_keep_alive(keep_alive)
    except ValueError as error:
        raise RequestError(f"keep_alive: {error}", param="keep_alive") from None
