"""Admits a parsed request: finds its model, checks its client's limits, and starts it."""

from __future__ import annotations

import math
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial

from backends.contract.errors import RequestError, WrongTaskError
from backends.contract.output import Delta
from gateway.serving.dispatch import Dispatch
from gateway.serving.job import Job
from gateway.serving.model_entry import ModelEntry
from gateway.serving.repeating import checked, with_identity
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service
from gateway.serving.transcript import Transcript

_NO_TOKEN_IDS = (
    "input must be text: another tokenizer's ids would give meaningless vectors. LangChain's "
    "OpenAIEmbeddings sends tiktoken's, unless it has check_embedding_ctx_length=False. "
    "For the model's own ids, serve it with --embed-token-ids"
)


def shed_load(service: Service, state: RequestState, model: object) -> None:
    """Refuse a request before its body is validated, if its only backend would refuse any.

    This only makes a flood cheap to turn away. The check that takes places in the queue is the
    backend's, in `admit`.
    """
    catalog = service.catalog
    if not isinstance(model, str | None):
        return
    if model is None and len(catalog.models) > 1:
        return
    state.progress.model = catalog.resolve(model)
    entries = catalog.models[state.progress.model]
    if len(entries) == 1 and entries[0].status == "ready":
        entries[0].backend.check_room()


@asynccontextmanager
async def admit(
    service: Service,
    state: RequestState,
    job: Job,
    transcripts: Sequence[Transcript] | None = None,
) -> AsyncIterator[AsyncIterator[Delta]]:
    """Start all of a job's requests or none, and give their deltas. Leaving aborts them.

    With `transcripts`, each request's reply goes on from its own, and is kept in it.
    """
    catalog = service.catalog
    model = catalog.resolve(job.model, job.task)
    state.progress.model = model
    _check_token_inputs(job, catalog.models[model])
    can_unload = all(entry.is_evictable for entry in catalog.models[model])
    if job.keep_seconds not in (None, math.inf) and not can_unload:
        state.ignored.add("keep_alive")

    async with AsyncExitStack() as stack:
        stack.enter_context(service.tracking(state))
        sequences = sum(request.choices for request in job.requests)
        await stack.enter_async_context(service.right_of_way.taken_by(state, sequences))
        stack.enter_context(state.within_client_limits())
        await stack.enter_async_context(service.pause.running(state))
        if job.requests:
            start = partial(_start_all, service, state, job, transcripts, stack)
        else:
            start = partial(_load_or_unload, state, job.keep_seconds, stack)
        try:
            deltas = await catalog.with_entries(model, start)
        except WrongTaskError as error:
            raise WrongTaskError(error.task, catalog.advice(error.task)) from None
        if job.keep_seconds is not None:
            catalog.keep_loaded(model, job.keep_seconds)
        if job.receipts:
            repeated = await checked(deltas, job.receipts, state.progress.backend_info())
            deltas = await stack.enter_async_context(aclosing(repeated))
        yield deltas


def _check_token_inputs(job: Job, entries: list[ModelEntry]) -> None:
    """Refuse token ids to embed, unless the operator has allowed them."""
    embeds_ids = job.task == "embed" and not isinstance(job.requests[0].prompts[0], str)
    if embeds_ids and not all(entry.config.serving.embed_token_ids for entry in entries):
        raise RequestError(_NO_TOKEN_IDS, param="input", code="unsupported_parameter")


async def _start_all(
    service: Service,
    state: RequestState,
    job: Job,
    transcripts: Sequence[Transcript] | None,
    cleanup: AsyncExitStack,
    entries: list[ModelEntry],
) -> AsyncIterator[Delta]:
    """Start each request at a backend. If one is refused, those before it are aborted."""
    sender = service.sender_of(state)
    if job.receipts:
        entries = with_identity(entries, job.receipts[0])
    dispatches = []
    async with AsyncExitStack() as started:
        for number, request in enumerate(job.requests):
            transcript = transcripts[number] if transcripts else None
            dispatch = Dispatch(
                state, entries, request.sent_by(sender), service.metrics, transcript
            )
            await dispatch.start()
            started.push_async_callback(dispatch.close)
            dispatches.append(dispatch)
        cleanup.push_async_exit(started.pop_all())
    if len(dispatches) == 1:
        return dispatches[0]
    return await cleanup.enter_async_context(aclosing(_one_after_another(dispatches)))


async def _one_after_another(dispatches: list[Dispatch]) -> AsyncGenerator[Delta]:
    """Yield the deltas of several requests, with their choices numbered through."""
    first_index = 0
    for dispatch in dispatches:
        async for delta in dispatch:
            yield replace(delta, index=first_index + delta.index)
        first_index += dispatch.request.choices


async def _load_or_unload(
    state: RequestState,
    keep_seconds: float | None,
    cleanup: AsyncExitStack,
    entries: list[ModelEntry],
) -> AsyncIterator[Delta]:
    """Load the model unless it is to be kept for no time. The one delta says which was done."""
    if keep_seconds != 0:
        for entry in entries:
            await entry.ensure_loaded(state)
    unloads = keep_seconds == 0 and any(entry.is_evictable for entry in entries)

    async def outcome() -> AsyncGenerator[Delta]:
        yield Delta(finish_reason="unload" if unloads else "load")

    return await cleanup.enter_async_context(aclosing(outcome()))
