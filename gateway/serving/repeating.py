"""Gives the reply on a request's receipt, or refuses. No other tokens are ever sent."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from backends.contract.backend import BackendInfo
from backends.contract.errors import ConflictError
from backends.contract.output import Delta
from backends.contract.receipt import Receipt, conflict, joined
from gateway.serving.model_entry import ModelEntry


def with_identity(entries: list[ModelEntry], receipt: Receipt) -> list[ModelEntry]:
    """Return the backends that are known to have a receipt's identity, or else all."""
    return [entry for entry in entries if entry.info.identity == receipt.identity] or entries


async def checked(
    deltas: AsyncIterator[Delta], receipts: Sequence[Receipt], info: BackendInfo
) -> AsyncGenerator[Delta]:
    """Wait for a whole reply and check it. Return its deltas, which a stream may then send."""
    # Before the work, where the model alone tells.
    if info.identity and (
        causes := receipts[0].model_differences(info.identity, info.identity_parts)
    ):
        raise conflict(causes)
    gathered = [delta async for delta in deltas]
    by_choice = {delta.index: delta.receipt for delta in gathered if delta.receipt}
    made = [by_choice[index] for index in sorted(by_choice)]
    if not made:
        message = "this model's backend gives no receipts, and so cannot repeat a reply"
        raise ConflictError(message, param="receipt", code="receipt_mismatch")
    if len(made) != len(receipts):
        made = [joined(made)]
        receipts = [joined(receipts)]
    for wanted, found in zip(receipts, made, strict=True):
        if causes := wanted.differences(found):
            raise conflict(causes)
    return _each_of(gathered)


async def _each_of(deltas: list[Delta]) -> AsyncGenerator[Delta]:
    for delta in deltas:
        yield delta
