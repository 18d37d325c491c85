"""Bounds the memory that requests make the server hold, one by one and all together."""

from __future__ import annotations

import threading

from backends.contract.errors import OverloadedError, RequestError
from backends.contract.sender import Allowance
from gateway.config.schema import Limits
from scheduler.shares import Shares

# About the most bytes that each takes, with the copies that are made on its way.
_BYTES_PER_BODY_BYTE = 4
_BYTES_PER_JSON_VALUE = 256
_BYTES_PER_TOKEN = 48
_BYTES_PER_SCORE = 400
_BYTES_PER_VECTOR_VALUE = 36
# Large requests cannot keep small ones out: for those a tenant may go a quarter past the limit.
_SMALL_BYTES = 1 << 20
_ROOM_FOR_SMALL = 1.25


class RequestMemory:
    """The bytes that all open requests hold, shared between tenants."""

    def __init__(self, limit: int) -> None:
        self._shares = Shares(limit)
        self._lock = threading.Lock()

    @property
    def total(self) -> int:
        return self._shares.total

    def change(self, tenant: str, held: int, more: int, *, is_small: bool) -> None:
        """Count `more` bytes for a request that has `held` so far, or raise `OverloadedError`."""
        shares = self._shares
        with self._lock:
            is_exempt = is_small and shares.held_by(tenant) < shares.capacity * _ROOM_FOR_SMALL
            if more > 0 and not is_exempt:
                self._check(tenant, held, more)
            shares.add(tenant, more)

    def _check(self, tenant: str, held: int, more: int) -> None:
        shares = self._shares
        room = f"{shares.capacity} bytes of limits.request_memory"
        # A lone request may pass the limit, and a tenant's only request may pass its share.
        is_alone = shares.total <= held
        is_tenants_only = shares.held_by(tenant) <= held
        if more > shares.free and not is_alone:
            raise OverloadedError(f"other requests fill the {room}", code="memory_full")
        if not is_tenants_only and not shares.allows(tenant, more, is_shared=bool(tenant)):
            raise OverloadedError(f"this key has its share of the {room}", code="memory_full")


class RequestAllowance(Allowance):
    """What one request holds of the `RequestMemory`, within its own limits."""

    def __init__(self, memory: RequestMemory, limits: Limits, tenant: str) -> None:
        self.scores = 0
        self._memory = memory
        self._limits = limits
        self._tenant = tenant
        self._lock = threading.Lock()
        self._bytes = 0
        self._tokens = 0
        self._is_closed = False

    def hold(self, size: int) -> None:
        with self._lock:
            self._change(size)

    def hold_body(self, size: int) -> None:
        self.hold(size * _BYTES_PER_BODY_BYTE)

    def hold_json_values(self, count: int) -> None:
        self.hold(count * _BYTES_PER_JSON_VALUE)

    def hold_values(self, count: int) -> None:
        self.hold(count * _BYTES_PER_VECTOR_VALUE)

    def hold_tokens(self, count: int) -> None:
        limit = self._limits.prompt_tokens
        refusal = f"the request exceeds the limit of {limit} prompt tokens (limits.prompt_tokens)"
        self._hold_tokens(count, limit, refusal)

    def hold_input_tokens(self, count: int) -> None:
        limit = self._limits.input_tokens
        refusal = f"the inputs exceed the limit of {limit} tokens (limits.input_tokens)"
        self._hold_tokens(count, limit, refusal)

    def hold_scores(self, count: int) -> None:
        limit = self._limits.scores
        with self._lock:
            if self.scores + count > limit:
                raise RequestError(
                    f"the reply would hold more than the limit of {limit} logprobs at once "
                    "(limits.scores); ask for fewer choices, tokens or alternatives",
                    param="logprobs",
                )
            # Only the scores decide whether this is small, so that a long prompt can still stream.
            self._change(count * _BYTES_PER_SCORE, on_top_of=self.scores * _BYTES_PER_SCORE)
            self.scores += count

    def free_scores(self, count: int) -> None:
        with self._lock:
            # A plugin may never have counted them.
            count = min(count, self.scores)
            self.scores -= count
            self._change(-count * _BYTES_PER_SCORE)

    def close(self) -> None:
        """Give everything back."""
        with self._lock:
            self._change(-self._bytes)
            self._is_closed = True

    def _hold_tokens(self, count: int, limit: int, refusal: str) -> None:
        with self._lock:
            self._tokens += count
            if self._tokens > limit:
                raise RequestError(refusal)
            self._change(count * _BYTES_PER_TOKEN)

    def _change(self, size: int, on_top_of: int | None = None) -> None:
        # The engine may still be in the step that it was in when the request ended.
        if self._is_closed:
            return
        if on_top_of is None:
            on_top_of = self._bytes
        is_small = on_top_of + size <= _SMALL_BYTES
        self._memory.change(self._tenant, self._bytes, size, is_small=is_small)
        self._bytes += size
