"""OpenAI's /v1/batches."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from gateway.batches.records import ENDINGS, Batch, new_id, now
from gateway.batches.rows import URLS
from gateway.batches.service import BatchService
from gateway.http.described import DescribedRoute, Operation
from gateway.http.documents import Json
from gateway.http.fields import unsupported
from gateway.http.responses import JsonResponse
from gateway.routes.batch_bodies import BatchBody, seconds_to_keep
from gateway.routes.pages import page_limit, page_of, report_unknown_parameters
from gateway.serving.reading import read_fields
from gateway.serving.request_state import RequestState

_WINDOW_SECONDS = 24 * 3600
_LIST_PARAMETERS = ("after", "limit")
_TIMED_STATUSES = ("in_progress", "finalizing", "cancelling", *ENDINGS)


async def create_batch(request: Request) -> Response:
    """Answer a file's requests in the background."""
    batches = BatchService.of(request)
    state = RequestState.of(request.scope)
    body = await read_fields(request, BatchBody)
    if body.endpoint not in URLS:
        raise unsupported("endpoint", f" unless it is one of {', '.join(URLS)}")
    most_seconds = batches.store.keep_seconds
    created_at = now()
    batch = Batch(
        id=new_id("batch_"),
        client_id=state.client_id,
        endpoint=body.endpoint,
        input_file_id=body.input_file_id,
        created_at=created_at,
        expires_at=created_at + _WINDOW_SECONDS,
        output_seconds=seconds_to_keep(
            body.output_expires_after, most_seconds, "output_expires_after"
        ),
        metadata=body.metadata,
    )
    await batches.create(state, batch)
    return JsonResponse(_batch_object(batch))


async def list_batches(request: Request) -> Response:
    """This key's batches, newest first."""
    batches = BatchService.of(request)
    state = RequestState.of(request.scope)
    report_unknown_parameters(request, _LIST_PARAMETERS)
    limit = page_limit(request, default=20, most=100)
    after = request.query_params.get("after")

    def respond() -> Response:
        found = batches.store.batches(state.client_id, after, limit + 1)
        return JsonResponse(page_of([_batch_object(batch) for batch in found], limit))

    return await batches.on_thread(state, respond)


async def get_batch(request: Request) -> Response:
    """A batch's status and, once it has ended, the ids of its results."""
    batches = BatchService.of(request)
    state = RequestState.of(request.scope)
    batch_id = request.path_params["batch_id"]
    batch = await batches.on_thread(state, lambda: batches.store.batch(state.client_id, batch_id))
    return JsonResponse(_batch_object(batch))


async def cancel_batch(request: Request) -> Response:
    """Stop a batch. It keeps the replies that it has."""
    state = RequestState.of(request.scope)
    batch = await BatchService.of(request).cancel(state, request.path_params["batch_id"])
    return JsonResponse(_batch_object(batch))


def _batch_object(batch: Batch) -> Json:
    counts = {"total": batch.total, "completed": batch.completed, "failed": batch.failed}
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.models[0] if len(batch.models) == 1 else None,
        "input_file_id": batch.input_file_id,
        "completion_window": "24h",
        "status": batch.status,
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        **{f"{status}_at": batch.reached_at.get(status) for status in _TIMED_STATUSES},
        "request_counts": counts,
        "usage": batch.usage,
        "metadata": batch.metadata,
    }


_EXAMPLE = {
    "input_file_id": "file-abc123",
    "endpoint": "/v1/chat/completions",
    "completion_window": "24h",
}
_CREATE = Operation("Batches", "The batch.", body=BatchBody, example=_EXAMPLE)
_LIST = Operation("Batches", "A page of batches.", parameters=_LIST_PARAMETERS)
_ONE = Operation("Batches", "The batch.")
ROUTES = [
    DescribedRoute("/v1/batches", create_batch, _CREATE),
    DescribedRoute("/v1/batches", list_batches, _LIST),
    DescribedRoute("/v1/batches/{batch_id}", get_batch, _ONE),
    DescribedRoute("/v1/batches/{batch_id}/cancel", cancel_batch, _ONE, method="POST"),
]
