"""OpenAI's /v1/files, for the requests and the results of batches."""

from __future__ import annotations

from collections.abc import AsyncIterator
from functools import partial
from typing import BinaryIO
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from backends.contract.errors import RequestError
from gateway.batches.records import StoredFile
from gateway.batches.service import BatchService
from gateway.batches.store import not_found
from gateway.batches.upload import Upload
from gateway.http.body import SizeLimit, body_chunks
from gateway.http.described import DescribedRoute, Operation
from gateway.http.documents import Json
from gateway.http.fields import unsupported
from gateway.http.forms import FORM, is_form
from gateway.http.responses import JsonResponse, WhileConnected
from gateway.http.uploads import UploadParser
from gateway.routes.batch_bodies import FileBody, seconds_to_keep
from gateway.routes.pages import page_limit, page_of, report_unknown_parameters
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

_FILE = SizeLimit("file_bytes")
# What goes between the event loop and a thread at once.
_PIECE_BYTES = 256 << 10
_MOST_LISTED = 10_000
_LIST_PARAMETERS = ("after", "limit", "order", "purpose")
_CONTENT_TYPE = "application/octet-stream"


async def create_file(request: Request) -> Response:
    """Upload a file of requests for a batch."""
    batches = BatchService.of(request)
    state = RequestState.of(request.scope)
    if not is_form(request.headers):
        raise RequestError(f"the body must be {FORM}, as from curl's -F file=@PATH")
    upload = await batches.on_thread(state, lambda: Upload(batches.store, state.client_id))
    try:
        fields = await _receive(request, upload)
        body = Service.of(request).validate(state, FileBody, _nested(fields))
        if body.purpose != "batch":
            raise unsupported("purpose", " unless it is batch; send a model's files in its request")
        seconds = seconds_to_keep(body.expires_after, batches.store.keep_seconds, "expires_after")
        file = await batches.on_thread(state, lambda: upload.keep(body.file, body.purpose, seconds))
    finally:
        await batches.on_thread(state, upload.close)
    return JsonResponse(_file_object(file))


async def list_files(request: Request) -> Response:
    """This key's files, newest first."""
    batches = BatchService.of(request)
    state = RequestState.of(request.scope)
    report_unknown_parameters(request, _LIST_PARAMETERS)
    limit = page_limit(request, _MOST_LISTED, _MOST_LISTED)
    after = request.query_params.get("after")
    purpose = request.query_params.get("purpose")
    order = request.query_params.get("order", "desc")
    if order not in ("asc", "desc"):
        raise RequestError("order must be asc or desc", param="order")

    def respond() -> Response:
        files = batches.store.files(state.client_id, after, limit + 1, purpose, order)
        return JsonResponse(page_of([_file_object(file) for file in files], limit))

    return await batches.on_thread(state, respond)


async def get_file(request: Request) -> Response:
    """A file's name, size and expiry."""
    batches = BatchService.of(request)
    state = RequestState.of(request.scope)
    file_id = request.path_params["file_id"]
    file = await batches.on_thread(state, lambda: batches.store.file(state.client_id, file_id))
    return JsonResponse(_file_object(file))


async def get_file_content(request: Request) -> Response:
    """A file's bytes."""
    return WhileConnected(partial(_send_content, request))


async def delete_file(request: Request) -> Response:
    """Delete a file. A batch that reads it goes on."""
    batches = BatchService.of(request)
    state = RequestState.of(request.scope)
    file_id = request.path_params["file_id"]
    await batches.on_thread(state, lambda: batches.store.delete_file(state.client_id, file_id))
    return JsonResponse({"id": file_id, "object": "file", "deleted": True})


async def _receive(request: Request, upload: Upload) -> dict[str, str]:
    """Write the form's file to `upload`, and return the form's fields."""
    batches = BatchService.of(request)
    state = RequestState.of(request.scope)
    parser = UploadParser(request.headers["content-type"], upload.write)

    def take(piece: bytes) -> None:
        parser.feed(piece)
        upload.count()

    async with body_chunks(request, Service.of(request).limits, _hold_nothing, _FILE) as chunks:
        async for piece in _pieces(chunks):
            await batches.on_thread(state, partial(take, piece))
    return parser.finish("file")


def _hold_nothing(size: int) -> None:
    """An upload goes to the disk, so it takes none of `request_memory`."""


async def _pieces(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Join small chunks, since each piece costs a turn on a thread and a transaction."""
    piece = bytearray()
    async for chunk in chunks:
        piece += chunk
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _nested(fields: dict[str, str]) -> Json:
    """Make an object of the fields that a form spells `expires_after[seconds]` and so on."""
    document: Json = {}
    expiry = {}
    for name, value in fields.items():
        if name.startswith(("expires_after[", "expires_after.")):
            expiry[name.removeprefix("expires_after").strip("[].")] = value
        else:
            document[name] = value
    if expiry:
        document.setdefault("expires_after", expiry)
    return document


async def _send_content(request: Request, send: Send) -> None:
    batches = BatchService.of(request)
    state = RequestState.of(request.scope)

    def open_content() -> tuple[StoredFile, BinaryIO]:
        file = batches.store.file(state.client_id, request.path_params["file_id"])
        try:
            return file, batches.store.path_of(file.id).open("rb")
        except FileNotFoundError:
            raise not_found("file", file.id) from None

    # Once it is open, a deletion cannot cut the download short.
    file, content = await batches.on_thread(state, open_content)
    with content:
        await send({"type": "http.response.start", "status": 200, "headers": _headers(file)})
        while piece := await batches.on_thread(state, lambda: content.read(_PIECE_BYTES)):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


def _headers(file: StoredFile) -> list[tuple[bytes, bytes]]:
    headers = {
        "content-type": _CONTENT_TYPE,
        "content-length": str(file.size),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        # A browser must never run an upload as a page of this server.
        "x-content-type-options": "nosniff",
    }
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def _file_object(file: StoredFile) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


_CREATE = Operation(
    "Batches", "The file.", body=FileBody, example={"purpose": "batch"}, is_form=True
)
_LIST = Operation("Batches", "A page of files.", parameters=_LIST_PARAMETERS)
_CONTENT = Operation("Batches", "The bytes.", media_types=(_CONTENT_TYPE,))
ROUTES = [
    DescribedRoute("/v1/files", create_file, _CREATE),
    DescribedRoute("/v1/files", list_files, _LIST),
    DescribedRoute("/v1/files/{file_id}", get_file, Operation("Batches", "The file.")),
    DescribedRoute("/v1/files/{file_id}", delete_file, Operation("Batches"), method="DELETE"),
    DescribedRoute("/v1/files/{file_id}/content", get_file_content, _CONTENT),
]
