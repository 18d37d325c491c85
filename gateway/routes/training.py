"""The routes that change adapters and weights. They exist only with `lora_dir`."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from backends.contract.errors import ForbiddenError, RequestError, StartupError, one_line
from backends.local.adapter_backend import AdapterLocation
from backends.runtime.confinement import path_within
from gateway.http.described import DescribedRoute, Operation
from gateway.http.responses import JsonResponse
from gateway.routes.training_bodies import LoadAdapterBody, UnloadAdapterBody, UpdateWeightsBody
from gateway.serving.adapter_entry import AdapterSpec
from gateway.serving.loader import run_on_daemon_thread
from gateway.serving.model_entry import ModelEntry
from gateway.serving.reading import read_fields
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

_PAUSE_MODES = ("abort", "wait", "keep")


def _as_admin(request: Request) -> Service:
    client = RequestState.of(request.scope).client
    if client and not client.is_admin:
        raise ForbiddenError("this needs a key that has admin = true", code="admin_key_required")
    return Service.of(request)


@contextlib.asynccontextmanager
async def _changing(service: Service, param: str) -> AsyncIterator[str]:
    """Be alone in changing the models, and give `lora_dir`. A failure is blamed on `param`."""
    folder = service.config.server.lora_dir
    assert folder is not None
    try:
        async with service.changing_models():
            yield folder
    except StartupError as error:
        raise RequestError(one_line(error), param=param) from error


def _bases_of(service: Service, model: str | None) -> list[ModelEntry]:
    entries = service.catalog.models[service.catalog.resolve(model)]
    if any(entry.parent_name or not entry.config.is_local for entry in entries):
        raise RequestError("model must be a base model that runs here", param="model")
    return entries


async def _load_adapter(request: Request) -> str:
    service = _as_admin(request)
    body = await read_fields(request, LoadAdapterBody)
    name = body.lora_name
    async with _changing(service, "lora_path") as folder:
        if not body.load_inplace and name in service.catalog.models:
            raise RequestError(f"{name!r} is loaded, and load_inplace is false", param="lora_name")
        spec = AdapterSpec(name, AdapterLocation(body.lora_path, folder), body.pinned)
        await service.catalog.add_adapter(spec, _bases_of(service, body.model))
    return name


async def _unload_adapter(request: Request) -> str:
    service = _as_admin(request)
    body = await read_fields(request, UnloadAdapterBody)
    async with service.changing_models():
        service.catalog.remove_adapter(body.lora_name)
    return body.lora_name


async def load_lora_adapter(request: Request) -> Response:
    """Serve an adapter beside its base."""
    return PlainTextResponse(f"Success: {await _load_adapter(request)!r} is loaded.")


async def unload_lora_adapter(request: Request) -> Response:
    """Stop serving an adapter. Its running requests go on."""
    return PlainTextResponse(f"Success: {await _unload_adapter(request)!r} is unloaded.")


async def load_for_sglang(request: Request) -> Response:
    """Serve an adapter beside its base."""
    await _load_adapter(request)
    return _loaded_adapters(Service.of(request))


async def unload_for_sglang(request: Request) -> Response:
    """Stop serving an adapter. Its running requests go on."""
    await _unload_adapter(request)
    return _loaded_adapters(Service.of(request))


def _loaded_adapters(service: Service) -> Response:
    paths = {adapter.name: adapter.spec.location.name for adapter in service.catalog.adapters}
    return JsonResponse({"success": True, "error_message": "", "loaded_adapters": paths})


async def update_weights_from_disk(request: Request) -> Response:
    """Give a model the weights in a folder. Running requests end on the old ones."""
    service = _as_admin(request)
    body = await read_fields(request, UpdateWeightsBody)
    async with _changing(service, "model_path") as folder:
        entries = _bases_of(service, body.model)
        path = await run_on_daemon_thread(partial(path_within, folder, body.model_path))
        if body.abort_all_requests:
            service.pause.abort_running()
        await service.update_weights(entries, path, body.weight_version)
        version = _bases_of(service, body.model)[0].config.options.weight_version
    if body.keep_pause:
        service.pause.start()
    message = "The weights are updated."
    return JsonResponse(
        {"success": True, "message": message, "num_paused_requests": 0, "weight_version": version}
    )


async def pause(request: Request) -> Response:
    """Hold new requests back. By `mode`, abort the running ones, wait for them, or keep them."""
    service = _as_admin(request)
    query = request.query_params
    waits = query.get("wait_for_inflight_requests", "").lower() in ("true", "1")
    mode = query.get("mode", "wait" if waits else "abort")
    if mode not in _PAUSE_MODES:
        raise RequestError(f"mode must be one of {', '.join(_PAUSE_MODES)}", param="mode")
    service.pause.start()
    if mode == "abort":
        service.pause.abort_running()
    if mode != "keep":
        await service.pause.wait_for_running()
    return JsonResponse({"status": "paused"})


async def resume(request: Request) -> Response:
    """End a pause."""
    _as_admin(request).pause.end()
    return JsonResponse({"status": "resumed"})


async def is_paused(request: Request) -> Response:
    """Whether new requests are held back."""
    return JsonResponse({"is_paused": Service.of(request).pause.is_on})


_TAG = "Training"
_LOAD = Operation(_TAG, body=LoadAdapterBody, example={"lora_name": "sql", "lora_path": "sql"})
_UNLOAD = Operation(_TAG, body=UnloadAdapterBody, example={"lora_name": "sql"})
_UPDATE = Operation(_TAG, body=UpdateWeightsBody, example={"model_path": "step-10"})
_TEXT = ("text/plain",)
ROUTES = [
    DescribedRoute("/v1/load_lora_adapter", load_lora_adapter, replace(_LOAD, media_types=_TEXT)),
    DescribedRoute(
        "/v1/unload_lora_adapter", unload_lora_adapter, replace(_UNLOAD, media_types=_TEXT)
    ),
    DescribedRoute("/load_lora_adapter", load_for_sglang, _LOAD),
    DescribedRoute("/unload_lora_adapter", unload_for_sglang, _UNLOAD),
    DescribedRoute("/update_weights_from_disk", update_weights_from_disk, _UPDATE),
    DescribedRoute("/pause", pause, Operation(_TAG, parameters=("mode",)), method="POST"),
    DescribedRoute("/resume", resume, Operation(_TAG), method="POST"),
    DescribedRoute("/is_paused", is_paused, Operation(_TAG)),
]
