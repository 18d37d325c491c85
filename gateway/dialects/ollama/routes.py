"""The routes that list, describe and download models."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import NoReturn

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from backends.contract.backend import BackendInfo, PromptTemplate
from backends.contract.description import ModelDescription
from backends.contract.errors import RequestError, StartupError, UnavailableError
from backends.contract.version import VERSION
from backends.weights.snapshots import DownloadProgress
from gateway.dialects.ollama.encoders import timestamp
from gateway.dialects.ollama.letter_case import GoBody
from gateway.dialects.ollama.showing import details, shown
from gateway.http.documents import Json
from gateway.http.fields import agreed
from gateway.http.framing import JsonLines, event_stream
from gateway.http.responses import JsonResponse, WhileConnected
from gateway.serving.loader import run_on_daemon_thread
from gateway.serving.model_entry import ModelEntry
from gateway.serving.pulling import needs_pull, pull
from gateway.serving.reading import read_fields
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

# The release of Ollama whose API this is. Clients turn features on by it.
_API_VERSION = "0.24.0"
_NEVER = 2**33
_LONGEST_NAME = 512


class ShowBody(GoBody):
    reported_unless = {"verbose": (False,), "system": ("",), "template": ("",)}

    model: str | None = None
    name: str | None = None


class PullBody(GoBody):
    reported_unless = {"insecure": (False,), "username": ("",), "password": ("",)}

    model: str | None = Field(None, max_length=_LONGEST_NAME)
    name: str | None = Field(None, max_length=_LONGEST_NAME)
    stream: bool = True


def _description_in(info: BackendInfo, template: PromptTemplate | None = None) -> ModelDescription:
    """Describe a model by what its backend says when it is loaded."""
    source = template.describe()["chat_template"] if template else None
    if isinstance(source, dict):
        source = source.get("default")
    return ModelDescription(
        architecture=str(info.details.get("architecture", "")),
        tasks=info.tasks,
        context_length=info.context_length,
        dimensions=info.details.get("dimensions"),
        reasons=bool(info.details.get("thought_format")),
        takes_images=bool(info.details.get("takes_images")),
        weight_type=str(info.details.get("dtype", "")).upper(),
        template=source if isinstance(source, str) else "",
    )


def _listed(name: str, entry: ModelEntry) -> Json:
    info = entry.info
    return {
        "name": name,
        "model": name,
        "size": info.details.get("weight_bytes", 0),
        # Clients need one to tell models apart. It says nothing of the weights.
        "digest": hashlib.sha256(name.encode()).hexdigest(),
        "details": details(_description_in(info)),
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


async def _describe(state: RequestState, entries: list[ModelEntry]) -> ModelDescription:
    """Ask one of a model's backends. Only a kind that cannot tell otherwise is loaded for it."""
    entry = next((entry for entry in entries if entry.can_serve), entries[0])
    try:
        description = await run_on_daemon_thread(entry.backend.describe)
    except StartupError as error:
        raise UnavailableError(f"the model {entry.name!r} cannot serve: {error}") from error
    if description:
        return description
    async with entry.used(state) as backend:
        description = _description_in(backend.info(), backend.template())
    return replace(description, architecture=description.architecture or entry.kind)


async def show(request: Request) -> Response:
    """What a model is and can do, with its system prompt and its defaults."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    with state.within_client_limits():
        body = await read_fields(request, ShowBody)
        name = service.catalog.resolve(agreed(model=body.model or None, name=body.name or None))
        state.progress.model = name
        description = await service.catalog.with_entries(name, partial(_describe, state))
    return JsonResponse({"modified_at": timestamp(service.started_at), **shown(name, description)})


async def pull_model(request: Request) -> Response:
    """Download a model from the hub, if the server allows it. One that is served stays as it is."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    body = await read_fields(request, PullBody)
    model = agreed(model=body.model or None, name=body.name or None)
    if model is None:
        raise RequestError("model is required", param="model")
    lines = _pull_lines(service, state, model, is_missing=needs_pull(service, model))

    async def respond(send: Send) -> None:
        with service.tracking(state), state.within_client_limits():
            async with aclosing(lines):
                await (_send_each if body.stream else _send_last)(lines, send)

    return WhileConnected(respond)


async def _pull_lines(
    service: Service, state: RequestState, model: str, *, is_missing: bool
) -> AsyncGenerator[Json]:
    if is_missing:
        async with aclosing(pull(service, state, model)) as reports:
            async for progress in reports:
                yield _progress_line(model, progress)
    yield {"status": "success"}


def _progress_line(model: str, progress: DownloadProgress) -> Json:
    if not progress.total:
        return {"status": "pulling manifest"}
    # Clients draw a bar for each digest. It says nothing of the files.
    digest = hashlib.sha256(f"{model} {progress.total}".encode()).hexdigest()
    counts = {"total": progress.total, "completed": progress.completed}
    return {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}", **counts}


async def _send_each(lines: AsyncGenerator[Json], send: Send) -> None:
    framing = JsonLines()
    async with event_stream(send, framing, ping_seconds=0) as send_event:
        try:
            async for line in lines:
                await send_event(framing.event(line))
        except RequestError as error:
            await send_event(framing.event({"error": str(error)}))


async def _send_last(lines: AsyncGenerator[Json], send: Send) -> None:
    last = None
    async for line in lines:
        last = line
    await JsonResponse(last).send_to(send)


async def version(request: Request) -> Response:
    """The release of Ollama whose API is spoken, and our own."""
    return JsonResponse({"version": _API_VERSION, "tidemill": VERSION})


async def change_store(request: Request) -> NoReturn:
    raise RequestError(
        "this server's models cannot be changed through its API; on its machine, run: "
        "tidemill create, tidemill rm or tidemill pull MODEL",
        code="unsupported_route",
    )
