"""The gateway's settings. A field with help is also a flag and a TIDEMILL_* variable."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from backends.contract.backend import Backend, BackendInfo
from backends.contract.durations import parse_keep_alive
from backends.contract.errors import StartupError
from backends.contract.request import MAX_TOP_LOGPROBS
from backends.contract.settings import check_choice, check_minimums, limit, naming_setting, setting
from backends.contract.sizes import parse_size
from backends.runtime.options import LocalOptions

MIB = 1 << 20
_SHORTEST_SECRET = 32


@dataclass(frozen=True)
class ServerOptions:
    """The table [server]."""

    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8000, "The port to listen on; 0 picks a free one.", at_least=0)
    enable_log_requests: bool = setting(True, "Log one line for each request.")
    log_format: str = setting("text", "text or json.")
    api_key: tuple[str, ...] = setting((), "A key that clients must send; may repeat.")
    api_key_file: str | None = setting(None, "A file with one key on each line.")
    open_metrics: bool = setting(False, "Serve /metrics without a key.")
    allowed_hosts: tuple[str, ...] = setting((), "A Host to accept on loopback; may repeat.")
    allowed_origins: tuple[str, ...] = setting((), "Origins that CORS allows, with * and commas.")
    allow_pull: bool = setting(False, "Let clients download models from the hub, by /api/pull.")
    drain_seconds: float = setting(25.0, "Time for running requests after SIGTERM.", at_least=0)
    ping_seconds: float = setting(15.0, "Ping idle streams this often; 0 for never.", at_least=0)
    session_db: str | None = setting(None, "An SQLite file that keeps resumable streams.")
    session_idle_seconds: float = setting(60.0, "Generate this long with no reader.", at_least=0)
    session_keep_seconds: float = setting(600.0, "Keep finished streams this long.", at_least=0)
    session_total_bytes: int = setting(256 * MIB, "Room for all resumable streams.", at_least=1)
    state_dir: str | None = setting(None, "The folder for responses, batches and the secret.")
    store_responses: bool = setting(True, "Keep responses, files and batches.")
    response_keep_days: float = setting(30.0, "Keep stored responses this long.", at_least=0)
    response_total_bytes: int = setting(1024 * MIB, "Room for all stored responses.", at_least=1)
    file_total_bytes: int = setting(4096 * MIB, "Room for all files and batches.", at_least=1)
    thought_secret: str | None = setting(None, "Seals thoughts; give all replicas the same.")
    memory_limit: int | str | None = setting(None, "For all models' weights and caches, as 12GiB.")
    lora_dir: str | None = setting(None, "Let clients load adapters and weights from this folder.")

    def __post_init__(self) -> None:
        check_minimums(self)
        check_choice("log_format", self.log_format, ("text", "json"))
        if self.port > 65535:
            raise StartupError(f"port must be at most 65535, not {self.port}")
        if self.thought_secret is not None and len(self.thought_secret) < _SHORTEST_SECRET:
            raise StartupError(f"thought_secret must have at least {_SHORTEST_SECRET} characters")
        with naming_setting("memory_limit"):
            parse_size(self.memory_limit or 0)
        if self.lora_dir is not None and not os.path.isdir(os.path.expanduser(self.lora_dir)):
            raise StartupError(f"lora_dir must be a folder, and {self.lora_dir!r} is none")

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size(self.memory_limit)


@dataclass(frozen=True)
class KeyOptions:
    """One of the tables [[keys]]: a client's API key and its limits."""

    key: str = field(repr=False)
    name: str | None = None
    max_concurrency: int | None = field(default=None, metadata={"at_least": 1})
    tokens_per_minute: int | None = field(default=None, metadata={"at_least": 1})
    # Whether it may load adapters and weights, and pause the server.
    admin: bool = False

    def __post_init__(self) -> None:
        check_minimums(self)
        if not re.fullmatch(r"[!-~]+", self.key):
            raise StartupError("an API key must be printable ASCII without spaces, and not empty")


@dataclass(frozen=True)
class Limits:
    """The table [limits], which docs/limits.md explains."""

    body_bytes: int = limit(32 * MIB)
    audio_bytes: int = limit(128 * MIB)
    file_bytes: int = limit(200 * MIB)
    batch_rows: int = limit(50_000)
    body_seconds: float = limit(60.0, 0.1)
    text_bytes: int = limit(4 * MIB)
    messages: int = limit(4096)
    tools: int = limit(512, 0)
    json_values: int = limit(1 << 19)
    prompt_tokens: int = limit(1 << 20)
    scores: int = limit(1 << 20)
    request_memory: int = limit(1024 * MIB)
    header_bytes: int = limit(64 << 10, 1024)
    json_depth: int = limit(64)
    choices: int = limit(512)
    inputs: int = limit(4096)
    input_bytes: int = limit(16 * MIB)
    input_tokens: int = limit(1 << 22)
    top_logprobs: int = setting(20, "The most alternatives for a token, up to 128.", at_least=0)
    stop_strings: int = limit(32, 0)
    stop_string_length: int = limit(256)
    bias_entries: int = limit(1024, 0)
    stall_seconds: float = limit(60.0, 0.1)
    stall_bytes: int = limit(4 * MIB)
    unload_seconds: float = limit(300.0, 0.01)

    def __post_init__(self) -> None:
        check_minimums(self)
        if self.top_logprobs > MAX_TOP_LOGPROBS:
            most = f"at most {MAX_TOP_LOGPROBS}"
            raise StartupError(f"top_logprobs must be {most}, not {self.top_logprobs}")


@dataclass(frozen=True)
class ServingOptions:
    """The settings of a table [[backends]] that every kind of backend has."""

    kind: str = "auto"
    model: str | None = None
    served_model_name: tuple[str, ...] = setting((), "The model's name in the API; may repeat.")
    lazy: bool | None = setting(None, "Load at first use, and unload when idle or in the way.")
    keep_alive: float | str | None = setting(
        None, "How long a lazy model may idle, such as 1h; -1 is for ever. Default: 5m."
    )
    # Names the backend in the X-Tidemill-Backend header.
    name: str | None = None
    breaker_failures: int = limit(3)
    breaker_seconds: float = limit(10.0, 0)
    embed_token_ids: bool = setting(False, "Let /v1/embeddings take the model's own token ids.")
    lora_modules: tuple[str, ...] = setting((), "Adapters to serve beside it, each as NAME=PATH.")

    def __post_init__(self) -> None:
        check_minimums(self)
        if self.name is not None and not re.fullmatch(r"[\w.:-]+", self.name, re.ASCII):
            raise StartupError("name may have letters, digits and any of . : _ -")
        if self.lazy is False and self.keep_alive is not None:
            raise StartupError("keep_alive is for a lazy model")
        with naming_setting("keep_alive"):
            parse_keep_alive(self.keep_alive or 0)
        if len(self.adapters) < len(self.lora_modules):
            raise StartupError("two lora_modules have the same name")

    @property
    def adapters(self) -> dict[str, str]:
        """The path of each of the `lora_modules`, by its name."""
        return dict(map(_name_and_path, self.lora_modules))

    @property
    def is_lazy(self) -> bool:
        return bool(self.lazy) or self.keep_alive is not None

    @property
    def keep_seconds(self) -> float:
        """How long the model stays loaded while it is idle."""
        if self.keep_alive is not None:
            return parse_keep_alive(self.keep_alive)
        return parse_keep_alive("5m" if self.lazy else -1)


def _name_and_path(module: str) -> tuple[str, str]:
    """Read NAME=PATH, or vLLM's JSON object."""
    name, _, path = module.partition("=")
    if module.lstrip().startswith("{"):
        try:
            given = json.loads(module)
            name, path = given["name"], given["path"]
        except (ValueError, KeyError):
            path = ""
    if not (isinstance(name, str) and isinstance(path, str) and name and path):
        raise StartupError(f"each of lora_modules must be NAME=PATH, unlike {module!r:.100}")
    return name, path


@dataclass(frozen=True)
class BackendEntry:
    """One of the tables [[backends]]. `options` are those of its kind."""

    serving: ServingOptions
    backend_class: type[Backend]
    options: Any
    # What can be told before it is loaded.
    known: BackendInfo = field(default_factory=lambda: BackendInfo(tasks=()))

    @property
    def is_local(self) -> bool:
        return isinstance(self.options, LocalOptions)

    @property
    def names(self) -> tuple[str, ...]:
        return self.serving.served_model_name or (self.serving.model or "",)


@dataclass(frozen=True)
class Config:
    server: ServerOptions
    limits: Limits
    backends: tuple[BackendEntry, ...]
    keys: tuple[KeyOptions, ...] = ()
    # If the backends are this machine's stored models: what there was when they were listed.
    store_state: object = None
