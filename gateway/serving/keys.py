"""API keys and their limits."""

from __future__ import annotations

import hashlib
import hmac
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from backends.contract.errors import OverloadedError
from gateway.config.schema import KeyOptions


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class Account:
    """What one key is using. Tokens refill evenly, and a running request may overdraw them."""

    def __init__(self, options: KeyOptions, number: int) -> None:
        self.digest = _digest(options.key)
        # Stays the same across restarts and replicas, and does not reveal the key.
        self.id = hashlib.sha256(b"account" + self.digest).hexdigest()[:24]
        self._requests = 0
        self._debt, self._debt_at = 0.0, time.monotonic()
        self.configure(options, number)

    def configure(self, options: KeyOptions, number: int) -> None:
        self.name = options.name or f"key-{number}"
        self._max_concurrency, self._per_minute = options.max_concurrency, options.tokens_per_minute

    def charge(self, tokens: int) -> None:
        if self._per_minute:
            now = time.monotonic()
            repaid = (now - self._debt_at) * self._per_minute / 60
            self._debt, self._debt_at = max(0.0, self._debt - repaid) + tokens, now

    @contextmanager
    def admit(self) -> Iterator[None]:
        self._check_limits()
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    def _check_limits(self) -> None:
        if self._max_concurrency and self._requests >= self._max_concurrency:
            message = f"this key is at its limit of {self._max_concurrency} concurrent requests"
            raise OverloadedError(f"{message} (max_concurrency)", code="rate_limit_exceeded")
        self.charge(0)
        if self._per_minute and self._debt >= self._per_minute:
            message = f"this key has used its limit of {self._per_minute} tokens a minute"
            error = OverloadedError(f"{message} (tokens_per_minute)", code="rate_limit_exceeded")
            error.retry_after = math.floor((self._debt / self._per_minute - 1) * 60) + 1
            raise error


class Keyring:
    def __init__(self, keys: Sequence[KeyOptions]) -> None:
        self.accounts: list[Account] = []
        self.replace(keys)

    def replace(self, keys: Sequence[KeyOptions]) -> None:
        """A key that stays keeps what it has used."""
        known, self.accounts = {each.digest: each for each in self.accounts}, []
        for number, options in enumerate(keys, 1):
            self.accounts.append(known.get(_digest(options.key)) or Account(options, number))
            self.accounts[-1].configure(options, number)

    def find(self, key: str) -> Account | None:
        """Takes the same time whichever key matches, and however nearly."""
        digest = _digest(key)
        matches = [each for each in self.accounts if hmac.compare_digest(each.digest, digest)]
        return matches[0] if matches else None
