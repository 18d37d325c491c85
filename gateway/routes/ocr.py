"""Text recognition."""

from __future__ import annotations

from collections.abc import AsyncGenerator

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backends.contract.errors import RequestError
from backends.ocr.recogniser import Recogniser
from gateway.http.body import read_body
from gateway.http.described import DescribedRoute, Operation
from gateway.http.fields import parse
from gateway.http.responses import JsonResponse, WhileConnected
from gateway.routes.ocr_body import OcrBody
from gateway.serving.service import Service

_MOST_FIELDS = 16


async def ocr(request: Request) -> Response:
    """The lines of text in an image, each with its box and confidence."""
    service = Service.of(request)
    recogniser: Recogniser = request.app.state.recogniser
    recogniser.require_installed()
    media_type = request.headers.get("content-type", "").lower()
    image: bytes | str
    if media_type.startswith("multipart/form-data"):
        image = await _from_form(request, service)
    elif media_type.startswith(("image/", "application/octet-stream")):
        image = await read_body(request, service.limits)
    else:
        image = (await service.read(request, OcrBody)).url

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        await JsonResponse(await recogniser.recognise(image))(scope, receive, send)

    return WhileConnected(respond)


async def _from_form(request: Request, service: Service) -> bytes | str:
    body = await read_body(request, service.limits)

    async def chunks() -> AsyncGenerator[bytes]:
        yield body

    parser = MultiPartParser(request.headers, chunks(), max_files=1, max_fields=_MOST_FIELDS)
    parser.spool_max_size = len(body)  # An upload is never written to disk.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"the form is malformed: {error!s:.200}") from None
    try:
        upload = form.get("file")
        if isinstance(upload, UploadFile) == ("image_url" in form):
            raise RequestError("the form needs either an upload named file or an image_url")
        fields = {name: value for name, value in form.items() if name != "file"}
        url = parse(OcrBody, {"image_url": ""} | fields, service.unknown_fields).url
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
