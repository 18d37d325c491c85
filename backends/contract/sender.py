"""Who sent a request, and what a backend records for them while it serves it."""

from __future__ import annotations

from dataclasses import dataclass, field


class Allowance:
    """The memory that one HTTP request may make the server hold.

    Any thread may use it. Past a limit, a method raises `RequestError`. This base has no limits.
    """

    def hold(self, size: int) -> None:
        """Count bytes, such as those of a decoded recording."""

    def hold_tokens(self, count: int) -> None:
        """Count the tokens of a prompt."""

    def hold_input_tokens(self, count: int) -> None:
        """Count the tokens of a text to embed or rerank."""

    def hold_values(self, count: int) -> None:
        """Count the values of vectors, before they are made."""

    def hold_scores(self, count: int) -> None:
        """Count the `TokenInfo` objects for logprobs or an echo, before they are made."""

    def free_scores(self, count: int) -> None:
        """Give back `TokenInfo` objects that have been sent or dropped."""


class IgnoredFields:
    """The hints and unknown fields of one request that have had no effect."""

    # A client chooses the names, so their number and length are bounded.
    MOST_NAMES = 20
    LONGEST_NAME = 96

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self.is_truncated = False

    @property
    def names(self) -> list[str]:
        return list(self._names)

    def add(self, name: str) -> None:
        """Record a field by its path, such as `messages.name`. Any thread may do so."""
        name = name[: self.LONGEST_NAME]
        if len(self._names) < self.MOST_NAMES:
            self._names[name] = None
        elif name not in self._names:
            self.is_truncated = True


@dataclass(frozen=True)
class Sender:
    """The client and the HTTP request that a `GenerationRequest` comes from."""

    # Derived from the API key, or "" without one. Clients share no cached prefixes.
    client_id: str = ""
    # The `client_id` if there are several clients, who then get shares of the server. Else "".
    tenant: str = ""
    # Unique to the HTTP request. Without tenants, the running batch is shared between requests.
    request_id: str = ""
    # Whether the body was large, so that preparing it must not hold up small ones.
    has_large_body: bool = False
    allowance: Allowance = field(default_factory=Allowance)
    # A backend adds to it before it has admitted the request, since it becomes a header.
    ignored: IgnoredFields = field(default_factory=IgnoredFields)
