"""Bounds the memory that requests make the server hold, one by one and all together."""

from __future__ import annotations

import threading
from collections import Counter

from backends.contract.errors import OverloadedError, RequestError
from backends.contract.sender import Allowance
from gateway.config.schema import Limits

# About the most that each takes, with the copies that are made on its way.
BODY_BYTE, JSON_VALUE, _TOKEN, _SCORE, _VALUE = 4, 256, 48, 400, 36
# Large requests cannot keep small ones out: for those a tenant may go a quarter past the limit.
_SMALL_BYTES, _ROOM_FOR_SMALL = 1 << 20, 1.25


class RequestMemory:
    """No tenant holds more than is free, so there is always room for another one. A request that
    is alone is bound only by its own limits."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._of_tenant: Counter[str] = Counter()
        self.total = 0

    def change(self, tenant: str, held: int, more: int, *, is_small: bool) -> None:
        """For a request that holds `held` bytes so far."""
        with self._lock:
            passes = is_small and self._of_tenant[tenant] < self._limit * _ROOM_FOR_SMALL
            if more > 0 and not passes:
                self._check(tenant, held, more)
            self._of_tenant[tenant] += more
            self.total += more

    def _check(self, tenant: str, held: int, more: int) -> None:
        free, room = (
            self._limit - self.total - more,
            f"{self._limit} bytes of limits.request_memory",
        )
        if free < 0 and self.total > held:
            raise OverloadedError(f"other requests fill the {room}", code="memory_full")
        if tenant and held < self._of_tenant[tenant] and self._of_tenant[tenant] + more > free:
            raise OverloadedError(f"this key has its share of the {room}", code="memory_full")


class CallAllowance(Allowance):
    def __init__(self, memory: RequestMemory, limits: Limits, tenant: str) -> None:
        self._memory, self._limits, self._tenant = memory, limits, tenant
        self._lock = threading.Lock()
        self._bytes = self._tokens = self.scores = 0
        self._closed = False

    def hold(self, size: int) -> None:
        with self._lock:
            self._change(size)

    def hold_tokens(self, count: int) -> None:
        with self._lock:
            self._tokens += count
            if self._tokens > (limit := self._limits.prompt_tokens):
                message = f"the request exceeds the limit of {limit} prompt tokens"
                raise RequestError(f"{message} (limits.prompt_tokens)")
            self._change(count * _TOKEN)

    def hold_input_tokens(self, count: int) -> None:
        with self._lock:
            self._tokens += count
            limit = self._limits.input_tokens
            if self._tokens > limit:
                message = f"the inputs exceed the limit of {limit} tokens (limits.input_tokens)"
                raise RequestError(message)
            self._change(count * _TOKEN)

    def hold_values(self, count: int) -> None:
        self.hold(count * _VALUE)

    def hold_scores(self, count: int) -> None:
        with self._lock:
            if self.scores + count > (limit := self._limits.scores):
                raise RequestError(
                    f"the reply would hold more than the limit of {limit} logprobs at once "
                    "(limits.scores); ask for fewer choices, tokens or alternatives",
                    param="logprobs",
                )
            self._change(count * _SCORE, held=self.scores * _SCORE)
            self.scores += count

    def free_scores(self, count: int) -> None:
        """They have been sent. A backend may never have held them."""
        with self._lock:
            count = min(count, self.scores)
            self.scores -= count
            self._change(-count * _SCORE)

    def close(self) -> None:
        with self._lock:
            self._change(-self._bytes)
            self._closed = True

    def _change(self, size: int, held: int | None = None) -> None:
        """`held` decides whether it is small, so that a long prompt's stream can be."""
        # The engine may still be in the step that it was in when the call ended.
        if not self._closed:
            is_small = (self._bytes if held is None else held) + size <= _SMALL_BYTES
            self._memory.change(self._tenant, self._bytes, size, is_small=is_small)
            self._bytes += size
