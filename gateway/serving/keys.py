"""API keys, and the limits of the clients that they name."""

from __future__ import annotations

import hashlib
import hmac
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from backends.contract.errors import OverloadedError
from gateway.config.schema import KeyOptions

# What a batch's running row is taken to cost, since it is charged only when it ends.
_ROW_TOKENS = 2048


def _digest(api_key: str) -> bytes:
    return hashlib.sha256(api_key.encode()).digest()


class Client:
    """The holder of one API key, and what they are using.

    Tokens are charged as a debt that is repaid evenly, so a running request may overdraw them.
    """

    def __init__(self, options: KeyOptions, number: int) -> None:
        self.key_digest = _digest(options.key)
        # Stays the same across restarts and replicas, and does not reveal the key.
        self.id = hashlib.sha256(b"account" + self.key_digest).hexdigest()[:24]
        self._running_requests = 0
        self._debt = 0.0
        self._debt_updated_at = time.monotonic()
        self.configure(options, number)

    def configure(self, options: KeyOptions, number: int) -> None:
        self.name = options.name or f"key-{number}"
        self.is_admin = options.admin
        self._max_concurrency = options.max_concurrency
        self._tokens_per_minute = options.tokens_per_minute

    @property
    def is_full(self) -> bool:
        """Whether it runs as many requests as it may."""
        return self._max_concurrency is not None and self._running_requests >= self._max_concurrency

    def can_spare_a_row(self, rows: int) -> bool:
        """Return whether a batch may add to its `rows` that run.

        It leaves live requests one place, if there are several, and about half of the tokens.
        """
        if self._max_concurrency and rows >= max(1, self._max_concurrency - 1):
            return False
        # This repays what is due.
        self.charge(0)
        expected_debt = self._debt + rows * _ROW_TOKENS
        if self._tokens_per_minute and expected_debt >= self._tokens_per_minute / 2:
            return False
        return not self.is_full

    def charge(self, tokens: int) -> None:
        if not self._tokens_per_minute:
            return
        now = time.monotonic()
        repaid = (now - self._debt_updated_at) * self._tokens_per_minute / 60
        self._debt = max(0.0, self._debt - repaid) + tokens
        self._debt_updated_at = now

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Count one running request, or raise `OverloadedError`."""
        self._check_concurrency()
        self._check_tokens()
        self._running_requests += 1
        try:
            yield
        finally:
            self._running_requests -= 1

    def _check_concurrency(self) -> None:
        if self.is_full:
            message = f"this key is at its limit of {self._max_concurrency} concurrent requests"
            raise OverloadedError(f"{message} (max_concurrency)", code="rate_limit_exceeded")

    def _check_tokens(self) -> None:
        limit = self._tokens_per_minute
        # This repays what is due.
        self.charge(0)
        if limit and self._debt >= limit:
            message = f"this key has used its limit of {limit} tokens a minute"
            error = OverloadedError(f"{message} (tokens_per_minute)", code="rate_limit_exceeded")
            minutes_overdrawn = self._debt / limit - 1
            error.retry_after = math.floor(minutes_overdrawn * 60) + 1
            raise error


class Keyring:
    """All clients."""

    def __init__(self, keys: Sequence[KeyOptions]) -> None:
        self.clients: list[Client] = []
        self.replace(keys)

    def replace(self, keys: Sequence[KeyOptions]) -> None:
        """Take over new keys. A client whose key stays keeps what it has used."""
        known = {client.key_digest: client for client in self.clients}
        self.clients = []
        for number, options in enumerate(keys, 1):
            client = known.get(_digest(options.key)) or Client(options, number)
            client.configure(options, number)
            self.clients.append(client)

    @property
    def client_ids(self) -> set[str]:
        return {client.id for client in self.clients}

    def find(self, api_key: str) -> Client | None:
        """Return the key's client, in the same time whichever key matches, and however nearly."""
        digest = _digest(api_key)
        matches = [
            client for client in self.clients if hmac.compare_digest(client.key_digest, digest)
        ]
        return matches[0] if matches else None
