"""OpenAI's lists, which a client reads page by page."""

from __future__ import annotations

import re
from collections.abc import Sequence

from starlette.requests import Request

from backends.contract.errors import RequestError
from gateway.http.documents import Json
from gateway.serving.request_state import RequestState


def page_limit(request: Request, default: int, most: int) -> int:
    given = request.query_params.get("limit", str(default))
    if not (re.fullmatch(r"[0-9]{1,9}", given) and 1 <= int(given) <= most):
        raise RequestError(f"limit must be a whole number from 1 to {most}", param="limit")
    return int(given)


def report_unknown_parameters(request: Request, known: Sequence[str]) -> None:
    for name in request.query_params:
        if name not in known:
            RequestState.of(request.scope).ignored.add(name)


def page_of(objects: list[Json], limit: int) -> Json:
    """Return the list of the first `limit` objects. One more of them means that it has more."""
    shown = objects[:limit]
    return {
        "object": "list",
        "data": shown,
        "first_id": shown[0]["id"] if shown else None,
        "last_id": shown[-1]["id"] if shown else None,
        "has_more": len(objects) > limit,
    }
