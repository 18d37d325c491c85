"""The routes that list and describe models."""

from __future__ import annotations

import hashlib
from functools import partial
from typing import NoReturn

from starlette.requests import Request
from starlette.responses import Response

from backends.contract.backend import BackendInfo, PromptTemplate
from backends.contract.errors import RequestError
from backends.contract.version import VERSION
from gateway.dialects.ollama.encoders import timestamp
from gateway.dialects.ollama.letter_case import GoBody
from gateway.http.documents import Json
from gateway.http.fields import agreed
from gateway.http.responses import JsonResponse
from gateway.serving.model_entry import ModelEntry
from gateway.serving.reading import read_fields
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

# The release of Ollama whose API this is. Clients turn features on by it.
_API_VERSION = "0.24.0"
_NEVER = 2**33


class ShowBody(GoBody):
    reported_unless = {"verbose": (False,)}

    model: str | None = None
    name: str | None = None


def _details(info: BackendInfo) -> Json:
    family = str(info.details.get("architecture", ""))
    formats = str(info.details.get("dtype", ""))
    return {
        "parent_model": "",
        "format": "",
        "family": family,
        "families": [family] if family else [],
        "parameter_size": "",
        "quantization_level": formats.upper(),
    }


def _capabilities(info: BackendInfo) -> list[str]:
    generates = "generate" in info.tasks
    able = {
        "completion": generates,
        "tools": generates,
        "thinking": info.details.get("thought_format"),
        "vision": info.details.get("takes_images"),
        "embedding": "embed" in info.tasks,
    }
    return [name for name, has_it in able.items() if has_it]


def _listed(name: str, entry: ModelEntry) -> Json:
    info = entry.info
    return {
        "name": name,
        "model": name,
        "size": info.details.get("weight_bytes", 0),
        # Clients need one to tell models apart. It says nothing of the weights.
        "digest": hashlib.sha256(name.encode()).hexdigest(),
        "details": _details(info),
    }


async def tags(request: Request) -> Response:
    """The served models."""
    service = Service.of(request)
    since = {"modified_at": timestamp(service.started_at)}
    models = [_listed(name, entries[0]) | since for name, entries in service.catalog.models.items()]
    return JsonResponse({"models": models})


async def running(request: Request) -> Response:
    """The models that are loaded."""
    models = []
    for name, entries in Service.of(request).catalog.models.items():
        loaded = [entry for entry in entries if entry.loaded]
        if not loaded:
            continue
        entry = loaded[0]
        model = _listed(name, entry)
        is_on_gpu = entry.info.details.get("device") == "cuda"
        model["size_vram"] = model["size"] if is_on_gpu else 0
        model["expires_at"] = timestamp(entry.expires_at or _NEVER)
        model["context_length"] = entry.info.context_length
        models.append(model)
    return JsonResponse({"models": models})


async def _inspect(
    state: RequestState, entries: list[ModelEntry]
) -> tuple[ModelEntry, BackendInfo, PromptTemplate | None]:
    """Return one of a model's entries with what its backend tells, loading it if need be."""
    entry = next((entry for entry in entries if entry.can_serve), entries[0])
    async with entry.used(state) as backend:
        return entry, backend.info(), backend.template()


async def show(request: Request) -> Response:
    """What a model is and can do. A lazy one is loaded for this."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    with state.within_client_limits():
        body = await read_fields(request, ShowBody)
        name = service.catalog.resolve(agreed(model=body.model or None, name=body.name or None))
        state.progress.model = name
        entry, info, template = await service.catalog.with_entries(name, partial(_inspect, state))
    source = template.describe()["chat_template"] if template else None
    if isinstance(source, dict):
        source = source.get("default")
    family = info.details.get("architecture", entry.kind)
    model_info = {"general.architecture": family, "general.basename": name}
    if info.context_length:
        model_info[f"{family}.context_length"] = info.context_length
    if dimensions := info.details.get("dimensions"):
        model_info[f"{family}.embedding_length"] = dimensions
    return JsonResponse(
        {
            "modified_at": timestamp(service.started_at),
            "template": source or "",
            "details": _details(info),
            "model_info": model_info,
            "capabilities": _capabilities(info),
        }
    )


async def version(request: Request) -> Response:
    """The release of Ollama whose API is spoken, and our own."""
    return JsonResponse({"version": _API_VERSION, "tidemill": VERSION})


async def change_store(request: Request) -> NoReturn:
    raise RequestError(
        "this server's models cannot be changed through its API; on its machine, name a model in "
        "the config file, or run: tidemill pull MODEL",
        code="unsupported_route",
    )
