"""The gateway's settings. A field with help is also a flag and a TIDEMILL_* variable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from backends.base import Backend
from backends.errors import StartupError
from backends.settings import check_minimums, limit, setting

MIB = 1 << 20


@dataclass(frozen=True)
class ServerOptions:
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8000, "The port to listen on; 0 picks a free one.", at_least=0)
    enable_log_requests: bool = setting(True, "Log one line for each request.")

    def __post_init__(self) -> None:
        check_minimums(self)
        if self.port > 65535:
            raise StartupError(f"port must be at most 65535, not {self.port}")


@dataclass(frozen=True)
class Limits:
    body_bytes: int = limit(32 * MIB)
    body_seconds: float = limit(60.0, 0.1)
    text_bytes: int = limit(4 * MIB)
    messages: int = limit(4096)
    json_depth: int = limit(64)
    choices: int = limit(128)
    top_logprobs: int = limit(20, 0)
    stop_strings: int = limit(32, 0)
    stop_string_length: int = limit(256)
    bias_entries: int = limit(1024, 0)
    stall_seconds: float = limit(60.0, 0.1)
    stall_bytes: int = limit(4 * MIB)

    def __post_init__(self) -> None:
        check_minimums(self)


@dataclass(frozen=True)
class ServingOptions:
    """The keys that a backend of any kind has."""

    kind: str = "auto"
    model: str | None = None
    served_model_name: tuple[str, ...] = setting((), "The model's name in the API; may repeat.")
    lazy: bool = False


@dataclass(frozen=True)
class BackendEntry:
    serving: ServingOptions
    backend_class: type[Backend]
    options: Any

    @property
    def names(self) -> tuple[str, ...]:
        return self.serving.served_model_name or (self.serving.model or "",)


@dataclass(frozen=True)
class Config:
    server: ServerOptions
    limits: Limits
    backends: tuple[BackendEntry, ...]
