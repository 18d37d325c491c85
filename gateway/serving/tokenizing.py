"""Uses a model's tokenizer off the event loop, and within a request's limits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import anyio

from backends.chat.messages.attachment_notes import with_attachment_notes
from backends.chat.messages.files import has_files
from backends.contract.backend import Backend, PromptTemplate
from backends.contract.errors import RequestError
from backends.contract.request import Chat
from gateway.serving.model_entry import ModelEntry
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

T = TypeVar("T")


async def on_a_thread(service: Service, state: RequestState, work: Callable[[], T]) -> T:
    """Do work on a thread, since even a short text may wait for the tokenizer's budget."""
    if state.has_large_body:
        return await service.run_sized(state, work)
    return await anyio.to_thread.run_sync(work)


async def find_template(
    service: Service, model: str | None
) -> tuple[Backend, PromptTemplate] | None:
    """Return the first of a model's backends that has a tokenizer here, with its template."""
    return await service.catalog.with_entries(model, _first_template)


async def require_template(service: Service, model: str | None) -> tuple[Backend, PromptTemplate]:
    tokenizing = await find_template(service, model)
    if tokenizing is None:
        raise RequestError("this model's backend has no tokenizer", param="model")
    return tokenizing


async def _first_template(entries: list[ModelEntry]) -> tuple[Backend, PromptTemplate] | None:
    for entry in entries:
        async with entry.used(object()) as backend:
            if template := backend.template():
                return backend, template
    return None


async def as_read_by(service: Service, state: RequestState, backend: Backend, chat: Chat) -> Chat:
    """Return the chat with this backend's text for PDFs, and its notes for other attachments."""
    if await service.run_sized(state, lambda: has_files(chat.messages)):
        chat = await backend.with_files_read(chat, service.sender_of(state))
    takes_images = bool(backend.info().details.get("takes_images"))
    add_notes = partial(with_attachment_notes, takes_images=takes_images, ignored=state.ignored)
    return await on_a_thread(service, state, lambda: add_notes(chat))


async def encode_prompt(
    service: Service,
    state: RequestState,
    template: PromptTemplate,
    prompt: str | Chat,
    *,
    add_special_tokens: bool = True,
) -> list[int]:
    """Tokenize a prompt, and charge the client for it."""
    most = service.limits.prompt_tokens
    ids = await on_a_thread(
        service,
        state,
        lambda: template.encode(prompt, most, add_special_tokens=add_special_tokens),
    )
    count = most + 1 if ids is None else len(ids)
    state.charge(count)
    service.allowance_of(state).hold_tokens(count)
    return ids or []
