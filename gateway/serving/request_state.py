"""What the gateway knows about one HTTP request."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field

from starlette.types import Scope

from backends.contract.errors import RequestError
from backends.contract.sender import IgnoredFields
from gateway.serving.keys import Client
from gateway.serving.memory import RequestAllowance
from gateway.serving.progress import Progress

LARGE_BODY_BYTES = 16 << 10
# The key under which a batch puts a row's state into the ASGI scope. No client can set it.
BATCH_ROW = "tidemill.batch_row"


@dataclass(eq=False)
class RequestState:
    """One request's client, costs and progress. It may outlive the request's connection."""

    # The `X-Request-Id` header, which a client may choose.
    request_id: str
    client: Client | None = None
    # The client's id if there are several clients, who then get shares of the server. Else "".
    tenant: str = ""
    # Whether it passed the checks of access, which `/health` does not insist on.
    has_access: bool = False
    is_batch_row: bool = False

    body_bytes: int = 0
    # A guess at its prompts' tokens, for backends that do not say.
    estimated_tokens: int = 0
    # Made when it first holds something.
    allowance: RequestAllowance | None = None

    ignored: IgnoredFields = field(default_factory=IgnoredFields)
    # Its API's own names for the fields that a backend refuses or ignores.
    field_names: Mapping[str, str] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    backend_name: str | None = None
    # How many seconds its stream may be held back, so that another backend can still step in.
    longest_silence: float | None = None
    # Why it ended badly, for the log. Never holds a client's text.
    failure: str | None = None

    # The ids under which it can be cancelled.
    cancel_ids: tuple[str | None, ...] = ()
    interruption: RequestError | None = None
    _wait: asyncio.Timeout | None = None

    @staticmethod
    def of(scope: Scope) -> RequestState:
        state: RequestState = scope["state"]["tidemill"]
        return state

    def attach_to(self, scope: Scope) -> None:
        scope["state"] = {**scope.get("state", {}), "tidemill": self}

    @property
    def client_id(self) -> str:
        return self.client.id if self.client else ""

    @property
    def has_large_body(self) -> bool:
        return self.body_bytes >= LARGE_BODY_BYTES

    def within_client_limits(self) -> AbstractContextManager[None]:
        """Count as one of the client's concurrent requests, or raise if it is past a limit."""
        return self.client.admit() if self.client else nullcontext()

    def charge(self, tokens: int) -> None:
        """Count tokens against the client's `tokens_per_minute`."""
        if self.client:
            self.client.charge(tokens)

    def note_failure(self, error: RequestError) -> None:
        self.failure = error.code or error.kind

    def interrupt(self, error: RequestError) -> None:
        """Make the present or next wait for a backend raise `error`."""
        if self.interruption is None:
            self.interruption = error
            if self._wait:
                self._wait.reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Wrap a wait for a backend, so that `interrupt` can end it."""
        if self.interruption:
            raise self.interruption
        try:
            async with asyncio.timeout(None) as self._wait:
                yield
        except TimeoutError as timeout:
            raise self.interruption or timeout from None
        finally:
            self._wait = None
