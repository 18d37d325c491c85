"""What a reply says about how it was made, so that anyone can make it again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from hashlib import sha256
from typing import Any

from backends.contract.errors import ConflictError, RequestError

VERSION = 1
HASH_DIGITS = 32
# These only serve to name what differs. The identity has the whole digest.
_PART_DIGITS = 6
_NONE = type(None)
_FIELD_TYPES = {
    "identity": (str,),
    "prompt": (str,),
    "reply": (str,),
    "parts": (dict,),
    "settings": (dict,),
    "seed": (int, _NONE),
    "date": (str, _NONE),
    "revision": (str, _NONE),
}
_MOST_ENTRIES = 64


@dataclass(frozen=True)
class Receipt:
    """The receipt of one choice, or of all choices of a reply."""

    identity: str
    # Hashes of the tokens.
    prompt: str
    reply: str
    # The start of each digest that the identity is made of.
    parts: Mapping[str, str] = field(default_factory=dict)
    # The sampling values that applied, defaults included.
    settings: Mapping[str, float] = field(default_factory=dict)
    # The first prompt's, if it had any effect.
    seed: int | None = None
    # The local time that the chat template saw, if it can write one.
    date: str | None = None
    # The commit of the weights on the hub.
    revision: str | None = None

    def as_json(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return {"version": VERSION, **given}

    @staticmethod
    def parse(document: Any) -> Receipt:
        """Read a receipt that a client has sent."""
        if not isinstance(document, dict):
            raise RequestError("receipt must be the object that a reply gave", param="receipt")
        if document.get("version") != VERSION:
            message = (
                f"receipt has version {document.get('version')!r:.20}, and only {VERSION} is known"
            )
            raise RequestError(message, param="receipt")
        values = {name: document.get(name) for name in _FIELD_TYPES}
        for name, value in values.items():
            if type(value) not in _FIELD_TYPES[name] or not _is_valid(name, value):
                raise RequestError(f"receipt.{name} is missing or not valid", param="receipt")
        return Receipt(**values)  # type: ignore[arg-type]

    def differences(self, other: Receipt) -> list[str]:
        """Name what differs. Each cause hides those that follow from it."""
        if model := self.model_differences(other.identity, other.parts):
            return model
        names = sorted(self.settings.keys() | other.settings.keys())
        causes = [name for name in names if self.settings.get(name) != other.settings.get(name)]
        if not causes and self.seed != other.seed:
            causes.append("seed")
        if self.prompt != other.prompt:
            causes.append("prompt")
        if not causes and self.reply != other.reply:
            causes.append("reply")
        return causes

    def model_differences(self, identity: str, parts: Mapping[str, str]) -> list[str]:
        """Name the parts in which a model differs from the one that made the reply."""
        if identity == self.identity:
            return []
        starts = starts_of(parts)
        names = sorted(self.parts.keys() | starts.keys()) if parts else []
        causes = [name for name in names if self.parts.get(name) != starts.get(name)]
        if fingerprint_in(identity) != fingerprint_in(self.identity):
            causes.append("fingerprint")
        return causes or ["identity"]


def _is_valid(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        return len(value) <= _MOST_ENTRIES
    if name == "date" and value is not None:
        return _is_date(value)
    return name != "seed" or value is None or abs(value) <= 2**65


def check_date(text: str | None, param: str) -> None:
    if text is not None and not _is_date(text):
        raise RequestError(f"{param} must be a time in ISO 8601", param=param)


def _is_date(text: str) -> bool:
    try:
        datetime.fromisoformat(text)
    except ValueError:
        return False
    return True


def present_date() -> str:
    """Return the local time, as a receipt has it."""
    return datetime.now().isoformat(timespec="seconds")


def fingerprint_in(identity: str) -> str:
    return identity.partition("@")[0]


def starts_of(parts: Mapping[str, str]) -> dict[str, str]:
    return {name: digest[:_PART_DIGITS] for name, digest in parts.items()}


def parse_receipts(given: Any) -> list[Receipt]:
    """Read one receipt for a whole reply, or a list with one for each result."""
    return [Receipt.parse(each) for each in (given if isinstance(given, list) else [given])]


def joined(receipts: Sequence[Receipt]) -> Receipt:
    """Return the receipt of a reply, from those of its choices in order."""
    first, *others = receipts
    if not others:
        return first
    prompt = _hash_of(receipt.prompt for receipt in receipts)
    return replace(first, prompt=prompt, reply=_hash_of(receipt.reply for receipt in receipts))


def _hash_of(hashes: Iterator[str]) -> str:
    return sha256("".join(hashes).encode()).hexdigest()[:HASH_DIGITS]


def conflict(causes: Sequence[str]) -> ConflictError:
    """Return the refusal of a request that does not give the reply on its receipt."""
    named = ", ".join(causes)[:300]
    message = f"this would not be the reply on the receipt; what differs: {named}"
    return ConflictError(message, param="receipt", code="receipt_mismatch")
