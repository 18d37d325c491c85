"""Uses a model's tokenizer for a call, off the event loop and within the call's limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import anyio

from backends.chat.messages.attachment_notes import with_attachment_notes
from backends.contract.backend import Backend, PromptTemplate
from backends.contract.request import Chat
from gateway.serving.call import Call
from gateway.serving.service import Service
from gateway.serving.slot import Slot

T = TypeVar("T")


async def on_a_thread(service: Service, call: Call, work: Callable[[], T]) -> T:
    """Even a short text may wait for the tokenizer's budget, but not behind large requests."""
    return await (service.work(call, work) if call.is_large else anyio.to_thread.run_sync(work))


async def find_template(
    service: Service, model: str | None
) -> tuple[Backend, PromptTemplate] | None:
    return await service.catalog.with_slots(model, _first_template)


async def _first_template(slots: list[Slot]) -> tuple[Backend, PromptTemplate] | None:
    for slot in slots:
        async with slot.used(object()) as backend:
            if template := backend.template():
                return backend, template
    return None


def as_read_by(backend: Backend, chat: Chat, call: Call) -> Chat:
    """The chat with the notes that this backend would put in the place of attachments."""
    takes_images = bool(backend.info().details.get("takes_images"))
    return with_attachment_notes(chat, takes_images=takes_images, ignored=call.ignored)


async def encode_prompt(
    service: Service,
    call: Call,
    template: PromptTemplate,
    prompt: Callable[[], str | Chat],
    *,
    add_special_tokens: bool = True,
) -> list[int]:
    most = service.limits.prompt_tokens
    ids = await on_a_thread(
        service,
        call,
        lambda: template.encode(prompt(), most, add_special_tokens=add_special_tokens),
    )
    call.charge(count := most + 1 if ids is None else len(ids))
    service.allowance_of(call).hold_tokens(count)
    return ids or []
