"""GET /v1/models"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from gateway.http.responses import JsonResponse
from gateway.serving.service import Service
from gateway.serving.slot import Slot


def _anthropic_fields(name: str, created: int) -> dict[str, Any]:
    """Anthropic's API has the same paths, so one object serves the clients of both."""
    created_at = datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}


def _model_object(name: str, slots: list[Slot], created: int) -> dict[str, Any]:
    described: dict[str, Any] = {"id": name, "object": "model", "created": created}
    described["owned_by"] = "tidemill"
    described |= _anthropic_fields(name, created)
    if tasks := dict.fromkeys(task for slot in slots for task in slot.tasks):
        described["tasks"] = list(tasks)
    if infos := [slot.backend.info() for slot in slots if slot.loaded]:
        lengths = [info.context_length for info in infos if info.context_length]
        described["max_model_len"] = min(lengths, default=None)
        described["max_input_tokens"] = described["max_model_len"]
        sampling = infos[0].default_sampling
        if sampling and all(info.default_sampling == sampling for info in infos):
            described["default_sampling"] = sampling
        described["backend"] = "; ".join(info.description for info in infos)
        identity = infos[0].exact_identity
        described["exact"] = all(info.exact and info.exact_identity == identity for info in infos)
        if described["exact"] and len(infos) == len(slots):
            described["identity"] = identity
    if all(slot.entry.is_local for slot in slots):
        described["resumable"] = True
    return described


async def list_models(request: Request) -> Response:
    """The served models."""
    service = Service.of(request)
    models = service.catalog.models.items()
    data = [_model_object(name, slots, service.started_at) for name, slots in models]
    page = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
    return JsonResponse({"object": "list", "data": data, **page})


async def get_model(request: Request) -> Response:
    """One served model."""
    service = Service.of(request)
    name = service.catalog.resolve(request.path_params["name"])
    return JsonResponse(_model_object(name, service.catalog.models[name], service.started_at))
