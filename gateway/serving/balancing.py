"""Chooses among the backends of one model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from backends.contract.request import Chat, GenerationRequest
from gateway.serving.slot import Slot

# A backend that probably holds the prefix is preferred until it has this many more sequences.
AFFINITY_SLACK = 3
_PREFIX_CHARACTERS = 512


def _prefix(request: GenerationRequest) -> bytes:
    """What stays the same from one turn of a conversation to the next."""
    prompt = request.prompts[0]
    if isinstance(prompt, Chat):
        first_user = next((i for i, m in enumerate(prompt.messages) if m["role"] == "user"), 0)
        opening = prompt.messages[: first_user + 1]
        text = "".join(str(message.get("content"))[:_PREFIX_CHARACTERS] for message in opening)
    else:
        text = str(prompt[:_PREFIX_CHARACTERS])
    return repr((request.tenant, request.cache_salt, text[:_PREFIX_CHARACTERS])).encode()


def candidates(slots: Sequence[Slot], request: GenerationRequest) -> list[Slot]:
    """The backends to try, in order."""
    if len(slots) == 1:
        return list(slots)
    usable = [slot for slot in slots if slot.can_serve and not slot.breaker.is_open]
    prefix, least = _prefix(request), min((slot.observed.running for slot in usable), default=0)

    def rank(slot: Slot) -> tuple[int, bytes]:
        # Rendezvous hashing: when a backend leaves, only its own prefixes move.
        affinity = hashlib.sha256(slot.label.encode() + prefix).digest()
        return max(slot.observed.running, least + AFFINITY_SLACK), affinity

    return sorted(usable, key=rank)
