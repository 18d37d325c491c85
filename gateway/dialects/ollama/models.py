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
from gateway.dialects.ollama.letter_case import GoBody
from gateway.dialects.ollama.replies import timestamp
from gateway.dialects.reply import Json
from gateway.http.fields import agreed
from gateway.http.responses import JsonResponse
from gateway.serving.call import Call
from gateway.serving.reading import read_fields
from gateway.serving.service import Service
from gateway.serving.slot import Slot

# The release of Ollama whose API this is. Clients turn features on by it.
_API_VERSION = "0.24.0"
_NEVER = 2**33


class ShowBody(GoBody):
    hints = {"verbose": (False,)}

    model: str | None = None
    name: str | None = None


def _info(slot: Slot) -> BackendInfo:
    return slot.backend.info() if slot.loaded else slot.known


def _details(info: BackendInfo) -> Json:
    family, formats = (str(info.details.get(key, "")) for key in ("architecture", "dtype"))
    return {
        "parent_model": "",
        "format": "",
        "family": family,
        "families": [family] * bool(family),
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


def _listed(name: str, slot: Slot) -> Json:
    info = _info(slot)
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
    models = [_listed(name, slots[0]) | since for name, slots in service.catalog.models.items()]
    return JsonResponse({"models": models})


async def running(request: Request) -> Response:
    """The models that are loaded."""
    models = []
    for name, slots in Service.of(request).catalog.models.items():
        if slot := next((each for each in slots if each.loaded), None):
            listed, info = _listed(name, slot), _info(slot)
            listed["size_vram"] = listed["size"] * (info.details.get("device") == "cuda")
            listed["expires_at"] = timestamp(slot.expires_at or _NEVER)
            models.append(listed | {"context_length": info.context_length})
    return JsonResponse({"models": models})


async def _look_at(
    call: Call, slots: list[Slot]
) -> tuple[Slot, BackendInfo, PromptTemplate | None]:
    slot = next((each for each in slots if each.can_serve), slots[0])
    async with slot.used(call) as backend:
        return slot, backend.info(), backend.template()


async def show(request: Request) -> Response:
    """What a model is and can do. A lazy one is loaded for this."""
    service, call = Service.of(request), Call.of(request.scope)
    with call.admitted():
        body = await read_fields(request, ShowBody)
        call.model = service.catalog.resolve(
            agreed(model=body.model or None, name=body.name or None)
        )
        slot, info, template = await service.catalog.with_slots(call.model, partial(_look_at, call))
    source = template.describe()["chat_template"] if template else None
    family = info.details.get("architecture", slot.kind)
    sizes = {
        "context_length": info.context_length,
        "embedding_length": info.details.get("dimensions"),
    }
    return JsonResponse(
        {
            "modified_at": timestamp(service.started_at),
            "template": (source.get("default") if isinstance(source, dict) else source) or "",
            "details": _details(info),
            "model_info": {"general.architecture": family, "general.basename": call.model}
            | {f"{family}.{key}": size for key, size in sizes.items() if size},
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
