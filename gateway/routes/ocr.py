"""Text recognition."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from backends.contract.errors import RequestError
from gateway.http.described import DescribedRoute, Operation
from gateway.http.responses import JsonResponse, WhileConnected
from gateway.routes.ocr_body import OcrBody
from gateway.serving.reading import read_bytes, read_fields
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

# What an image counts against a key's tokens_per_minute.
TOKENS_PER_IMAGE = 1000
_MOST_FIELDS = 16
_PARSED_AT_ONCE = 8 << 10


async def ocr(request: Request) -> Response:
    """The lines of text in an image, each with its box and confidence."""
    state = RequestState.of(request.scope)
    recogniser = request.app.state.recogniser
    recogniser.require_installed()
    with state.within_client_limits():
        image = await _image(request)

    async def respond(send: Send) -> None:
        with state.within_client_limits():
            state.charge(TOKENS_PER_IMAGE)
            answer = await recogniser.recognise(image, state.tenant)
        await JsonResponse(answer).send_to(send)

    return WhileConnected(respond)


async def _image(request: Request) -> bytes | str:
    """Return the image's bytes or its URL, from a form, a raw body or JSON."""
    media_type = request.headers.get("content-type", "").lower()
    if media_type.startswith("multipart/form-data"):
        return await _from_form(request, Service.of(request))
    if media_type.startswith(("image/", "application/octet-stream")):
        return await read_bytes(request)
    return (await read_fields(request, OcrBody)).url


async def _from_form(request: Request, service: Service) -> bytes | str:
    body = await read_bytes(request)

    async def chunks() -> AsyncGenerator[bytes]:
        # The parser is Python, and its time depends on the bytes.
        for start in range(0, len(body), _PARSED_AT_ONCE):
            yield body[start : start + _PARSED_AT_ONCE]
            await asyncio.sleep(0)

    parser = MultiPartParser(request.headers, chunks(), max_files=1, max_fields=_MOST_FIELDS)
    parser.spool_max_size = len(body)  # An upload is never written to disk.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"the form is malformed: {error!s:.200}") from None
    try:
        upload = form.get("file")
        has_upload = isinstance(upload, UploadFile)
        has_url = "image_url" in form
        if has_upload == has_url:
            raise RequestError("the form needs either an upload named file or an image_url")
        fields = {name: value for name, value in form.items() if name != "file"}
        state = RequestState.of(request.scope)
        url = service.validate(state, OcrBody, {"image_url": ""} | fields).url
        return await upload.read() if isinstance(upload, UploadFile) else url
    finally:
        await form.close()


# A picture of the word TIDE.
_PICTURE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAEgAAAAgAQAAAACZMQPdAAAASklEQVR42mP8zwAFTAy0YzWy2DL9ZWRgYPj/57/Nnz"
    "////9nYmBgYGBygKljROhIwG8eE5z1D1N2AaaO/w4MGPayMjAyMDBSxecAG/8X2fqM4x4AAAAASUVORK5CYII="
)
_OCR = Operation(
    "Images",
    "The lines that were read.",
    body=OcrBody,
    example={"image_url": _PICTURE},
    upload="file",
)
ROUTES = [DescribedRoute("/v1/ocr", ocr, _OCR)]
