"""Text recognition."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from backends.contract.errors import RequestError
from gateway.http.described import DescribedRoute, Operation
from gateway.http.forms import is_form
from gateway.http.responses import JsonResponse, WhileConnected
from gateway.routes.ocr_body import OcrBody
from gateway.serving.reading import read_bytes, read_fields, read_form
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

# What an image counts against a key's tokens_per_minute.
TOKENS_PER_IMAGE = 1000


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
    if is_form(request.headers):
        return await _from_form(request)
    if media_type.startswith(("image/", "application/octet-stream")):
        return await read_bytes(request)
    return (await read_fields(request, OcrBody)).url


async def _from_form(request: Request) -> bytes | str:
    fields = await read_form(request)
    upload = fields.pop("file", None)
    if isinstance(upload, bytes) == ("image_url" in fields):
        raise RequestError("the form needs either an upload named file or an image_url")
    state = RequestState.of(request.scope)
    url = Service.of(request).validate(state, OcrBody, {"image_url": ""} | fields).url
    return upload if isinstance(upload, bytes) else url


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
