"""Health, metrics and the resolved settings. None of them waits for an engine."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from backends.contract.version import versions
from gateway.http.described import DescribedRoute, Operation
from gateway.http.responses import JsonResponse
from gateway.serving.catalog import Catalog
from gateway.serving.model_entry import ModelEntry
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service
from gateway.streams.registry import StreamRegistry

_BEST_FIRST = ("ready", "idle", "loading", "failed")


def _healthiest(entries: list[ModelEntry]) -> ModelEntry:
    return min(entries, key=lambda entry: _BEST_FIRST.index(entry.status))


def _is_healthy(catalog: Catalog) -> bool:
    """Return whether every model that is not lazy can serve, and at least one has not failed."""
    for entries in catalog.models.values():
        # A lazy model that cannot load is reported, but does not take the others out of service.
        is_lazy = all(entry.lazy for entry in entries)
        if not is_lazy and _healthiest(entries).status not in ("ready", "idle"):
            return False
    return not catalog.entries or any(entry.status != "failed" for entry in catalog.entries)


def _model_health(entries: list[ModelEntry]) -> dict[str, Any]:
    best = _healthiest(entries)
    report: dict[str, Any] = {"status": best.status}
    if best.loaded:
        info = best.backend.info()
        report["context_length"] = info.context_length
        if info.fallback_reason:
            report |= {"compute_mode": "cpu-fallback", "fallback_reason": info.fallback_reason}
    if problems := [entry.problem for entry in entries if entry.problem]:
        report["error"] = "; ".join(problems)
    return report


async def health(request: Request) -> Response:
    """200 when the models can serve, else 503."""
    service = Service.of(request)
    catalog = service.catalog
    if service.draining:
        status = "draining"
    elif _is_healthy(catalog):
        status = "ok"
    else:
        status = "unavailable"
    body: dict[str, Any] = {"status": status}
    # Errors and the names of models may hold local paths.
    if RequestState.of(request.scope).has_access:
        body["models"] = {name: _model_health(entries) for name, entries in catalog.models.items()}
        if store := StreamRegistry.of(request).store:
            body["persistence"] = f"off: {store.failure}" if store.failure else "on"
    return JsonResponse(body, 200 if status == "ok" else 503)


async def live(request: Request) -> Response:
    """200 while the process runs."""
    return JsonResponse({"status": "ok"})


async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    page = generate_latest(Service.of(request).metrics.registry)
    return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _resolved_settings(entry: ModelEntry) -> dict[str, Any]:
    summary = {"models": entry.names, "backend": entry.kind, "status": entry.status}
    if not entry.loaded:
        return summary
    info = asdict(entry.backend.info())
    return summary | dict(info.pop("details")) | info


async def runtime(request: Request) -> Response:
    """Each backend's resolved settings, and library versions."""
    backends = [_resolved_settings(entry) for entry in Service.of(request).catalog.entries]
    return JsonResponse({"backends": backends, "versions": versions()})


_HEALTH = Operation(
    returns="The status. With a key, or where none is needed, also each model's.",
    other_replies={"503": "The same, while a model is loading or has failed."},
)
ROUTES = [
    DescribedRoute("/health", health, _HEALTH),
    DescribedRoute("/v1/health", health, _HEALTH, name="health_at_v1_health"),
    DescribedRoute("/health/live", live, Operation()),
    DescribedRoute("/metrics", metrics, Operation(media_types=("text/plain",))),
    DescribedRoute("/v1/runtime", runtime, Operation()),
]
