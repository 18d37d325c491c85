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
from gateway.serving.call import Call
from gateway.serving.service import Service
from gateway.serving.slot import Slot
from gateway.streams.registry import StreamRegistry

_BEST_FIRST = ("ready", "idle", "loading", "failed")


def _model_health(slots: list[Slot]) -> dict[str, Any]:
    best = min(slots, key=lambda slot: _BEST_FIRST.index(slot.status))
    report: dict[str, Any] = {"status": best.status}
    if best.loaded:
        info = best.backend.info()
        report["context_length"] = info.context_length
        if info.fallback_reason:
            report |= {"compute_mode": "cpu-fallback", "fallback_reason": info.fallback_reason}
    if problems := [slot.problem for slot in slots if slot.problem]:
        report["error"] = "; ".join(problems)
    return report


async def health(request: Request) -> Response:
    """200 when the models can serve, else 503."""
    service = Service.of(request)
    catalog = service.catalog
    models = {name: _model_health(slots) for name, slots in catalog.models.items()}
    # A lazy model that cannot load is reported, but does not take the others out of service.
    eager = [name for name, slots in catalog.models.items() if not all(s.lazy for s in slots)]
    healthy = all(models[name]["status"] in ("ready", "idle") for name in eager) and any(
        report["status"] != "failed" for report in models.values()
    )
    status = "draining" if service.draining else "ok" if healthy else "unavailable"
    body: dict[str, Any] = {"status": status}
    # Errors and the names of models may hold local paths.
    if Call.of(request.scope).has_access:
        body["models"] = models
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


def _resolved(slot: Slot) -> dict[str, Any]:
    state = {"models": slot.names, "backend": slot.kind, "status": slot.status}
    if not slot.loaded:
        return state
    info = asdict(slot.backend.info())
    return state | dict(info.pop("details")) | info


async def runtime(request: Request) -> Response:
    """Each backend's resolved settings, and library versions."""
    backends = [_resolved(slot) for slot in Service.of(request).catalog.slots]
    return JsonResponse({"backends": backends, "versions": versions()})


_HEALTH = Operation(
    returns="The status. With a key, or where none is needed, also each model's.",
    other_replies={"503": "The same, while a model is loading or has failed."},
)
ROUTES = [
    DescribedRoute("/health", health, _HEALTH),
    DescribedRoute("/health/live", live, Operation()),
    DescribedRoute("/metrics", metrics, Operation(media_types=("text/plain",))),
    DescribedRoute("/v1/runtime", runtime, Operation()),
]
