"""Chooses among the backends of one model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from backends.chat.messages.parts import KIND_OF_PART, source_of
from backends.contract.messages import Message, parts_of
from backends.contract.request import Chat, GenerationRequest, Prompt
from gateway.serving.model_entry import ModelEntry

# A backend that probably holds the prefix is preferred until it has this many more sequences.
AFFINITY_SLACK = 3
# No more of a prompt is looked at, since this runs on the event loop.
_MOST_CHARACTERS = 512
_MOST_ITEMS = 8


def candidates(entries: Sequence[ModelEntry], request: GenerationRequest) -> list[ModelEntry]:
    """Return the backends to try, in order."""
    if len(entries) == 1:
        return list(entries)
    usable = [entry for entry in entries if entry.is_worth_trying and not entry.breaker.is_open]
    key = _affinity_key(request)
    least_running = min((entry.observed.running for entry in usable), default=0)

    def rank(entry: ModelEntry) -> tuple[bool, int, bytes]:
        # Rendezvous hashing: when a backend leaves, only its own prefixes move.
        affinity = hashlib.sha256(entry.label.encode() + key).digest()
        load = max(entry.observed.running, least_running + AFFINITY_SLACK)
        return not entry.takes_newcomers, load, affinity

    return sorted(usable, key=rank)


def twins(entries: Sequence[ModelEntry], kind: str, identity: str | None) -> list[ModelEntry]:
    """Return the loaded backends of this kind and identity, the most promising first."""
    loaded = (entry for entry in entries if entry.loaded and entry.kind == kind)
    same = (entry for entry in loaded if entry.info.exact_identity == identity)
    return sorted(same, key=lambda entry: (entry.breaker.is_open, entry.observed.running))


def _affinity_key(request: GenerationRequest) -> bytes:
    """Return a key that stays the same from one turn of a conversation to the next."""
    salt = request.cache_salt[:_MOST_CHARACTERS]
    opening = _opening_of_prompt(request.prompts[0])[:_MOST_CHARACTERS]
    return repr((request.sender.tenant, salt, opening)).encode()


def _opening_of_prompt(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, Chat):
        # The ids have not been checked yet.
        return str([token for token in prompt[:_MOST_CHARACTERS] if type(token) is int])
    opening = ""
    for message in prompt.messages[:_MOST_ITEMS]:
        opening += _opening_of_message(message)
        if message["role"] == "user":
            break
    return opening


def _opening_of_message(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content[:_MOST_CHARACTERS]
    opening = ""
    for part in parts_of(message)[:_MOST_ITEMS]:
        text = source_of(part) if part["type"] in KIND_OF_PART else part.get("text")
        opening += (text or "")[:_MOST_CHARACTERS]
    return opening
