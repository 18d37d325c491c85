"""Chooses among the backends of one model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from backends.chat.messages.parts import KIND_OF_PART, source_of
from backends.contract.request import Chat, GenerationRequest
from gateway.serving.slot import Slot

# A backend that probably holds the prefix is preferred until it has this many more sequences.
AFFINITY_SLACK = 3
_PREFIX_CHARACTERS, _PREFIX_MESSAGES = 512, 8


def _opening(content: Any) -> str:
    """Without looking at more of it than that: this runs on the event loop."""
    parts = content[:_PREFIX_MESSAGES] if isinstance(content, list) else [{"text": content}]
    pieces = (
        source_of(each) if each.get("type") in KIND_OF_PART else each.get("text") for each in parts
    )
    return "".join((piece or "")[:_PREFIX_CHARACTERS] for piece in pieces)


def _prefix(request: GenerationRequest) -> bytes:
    """What stays the same from one turn of a conversation to the next."""
    prompt = request.prompts[0]
    if isinstance(prompt, Chat):
        text = ""
        for message in prompt.messages[:_PREFIX_MESSAGES]:
            text += _opening(message.get("content"))
            if message["role"] == "user":
                break
    else:
        opening = prompt[:_PREFIX_CHARACTERS]
        text = opening if isinstance(opening, str) else str([x for x in opening if type(x) is int])
    return repr(
        (request.tenant, request.cache_salt[:_PREFIX_CHARACTERS], text[:_PREFIX_CHARACTERS])
    ).encode()


def candidates(slots: Sequence[Slot], request: GenerationRequest) -> list[Slot]:
    """The backends to try, in order."""
    if len(slots) == 1:
        return list(slots)
    usable = [slot for slot in slots if slot.is_worth_trying and not slot.breaker.is_open]
    prefix, least = _prefix(request), min((slot.observed.running for slot in usable), default=0)

    def rank(slot: Slot) -> tuple[bool, int, bytes]:
        # Rendezvous hashing: when a backend leaves, only its own prefixes move.
        affinity = hashlib.sha256(slot.label.encode() + prefix).digest()
        load = max(slot.observed.running, least + AFFINITY_SLACK)
        return not slot.takes_newcomers, load, affinity

    return sorted(usable, key=rank)


def twins(slots: Sequence[Slot], kind: str, identity: str | None) -> list[Slot]:
    """Those that would give the same deltas, as far as is known; the most promising first."""
    alike = (slot for slot in slots if slot.loaded and slot.kind == kind)
    same = (slot for slot in alike if slot.backend.info().exact_identity == identity)
    return sorted(same, key=lambda slot: (slot.breaker.is_open, slot.observed.running))
