"""GET /v1/models"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from backends.contract.tasks import TASKS_OF_KIND
from gateway.http.responses import JsonResponse
from gateway.serving.model_entry import ModelEntry
from gateway.serving.service import Service


def _anthropic_fields(name: str, created: int) -> dict[str, Any]:
    """Return the fields of Anthropic's model object. Its API has the same paths as OpenAI's."""
    created_at = datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}


def _model_object(name: str, entries: list[ModelEntry], created: int) -> dict[str, Any]:
    model: dict[str, Any] = {"id": name, "object": "model", "created": created}
    model["owned_by"] = "tidemill"
    if parent := entries[0].parent_name:
        model["parent"] = parent
    model |= _anthropic_fields(name, created)
    tasks = dict.fromkeys(
        task for entry in entries for task in entry.tasks if task in TASKS_OF_KIND
    )
    if tasks:
        model["tasks"] = list(tasks)
    model |= _fields_of_loaded(entries)
    if all(entry.config.is_local for entry in entries):
        model["resumable"] = True
    return model


def _fields_of_loaded(entries: list[ModelEntry]) -> dict[str, Any]:
    """Return the fields that only loaded backends can tell, as far as they agree."""
    infos = [entry.info for entry in entries if entry.loaded]
    if not infos:
        return {}
    shortest = min((info.context_length for info in infos if info.context_length), default=None)
    fields: dict[str, Any] = {"max_model_len": shortest, "max_input_tokens": shortest}
    sampling = infos[0].default_sampling
    if sampling and all(info.default_sampling == sampling for info in infos):
        fields["default_sampling"] = sampling
    fields["backend"] = "; ".join(info.description for info in infos)
    identity = infos[0].exact_identity
    fields["exact"] = all(info.exact and info.exact_identity == identity for info in infos)
    if fields["exact"] and len(infos) == len(entries):
        fields["identity"] = identity
    return fields


async def list_models(request: Request) -> Response:
    """The served models."""
    service = Service.of(request)
    models = service.catalog.models.items()
    data = [_model_object(name, entries, service.started_at) for name, entries in models]
    names = [model["id"] for model in data] or [None]
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return JsonResponse({"object": "list", "data": data, **page})


async def get_model(request: Request) -> Response:
    """One served model."""
    service = Service.of(request)
    name = service.catalog.resolve(request.path_params["name"])
    return JsonResponse(_model_object(name, service.catalog.models[name], service.started_at))
