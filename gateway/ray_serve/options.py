"""Derives a Ray Serve deployment's settings from the config file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from backends.contract.errors import StartupError
from backends.contract.settings import check_minimums, limit
from backends.runtime.options import LocalOptions
from gateway.config.schema import BackendEntry, Config

# Room beyond a full queue, so that health checks, cancels and the scheduler's 429s get through.
SPARE_REQUESTS = 64
# New replicas are asked for before the batch is full, because they take a while to load.
TARGET_SHARE = 0.75
_CLOSING_SECONDS = 5
_SESSION_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


@dataclass(frozen=True)
class RayOptions:
    """The arguments of the Ray Serve application."""

    config: str
    min_replicas: int = limit(1, 0)
    max_replicas: int = limit(8)
    target_requests: int | None = field(default=None, metadata={"at_least": 1})
    upscale_seconds: float = limit(30.0, 0)
    downscale_seconds: float = limit(600.0, 0)
    gpus: float | None = field(default=None, metadata={"at_least": 0})
    sticky_sessions: bool = True

    def __post_init__(self) -> None:
        check_minimums(self)
        if self.min_replicas > self.max_replicas:
            raise StartupError("min_replicas must be at most max_replicas")


def deployment_options(config: Config, options: RayOptions) -> dict[str, Any]:
    """Return the arguments for `serve.deployment`."""
    if config.server.session_db:
        raise StartupError("session_db cannot be used on Ray, where no replica owns a file")
    running = sum(_scheduling(entry).max_num_seqs for entry in config.backends)
    waiting = sum(_scheduling(entry).max_waiting for entry in config.backends)
    threads = [_scheduling(entry).threads for entry in config.backends if entry.is_local]
    gpus = max(map(_gpus, config.backends)) if options.gpus is None else options.gpus
    settings: dict[str, Any] = {
        "name": "tidemill",
        # Ray's default of 5 would keep the batch nearly empty.
        "max_ongoing_requests": running + waiting + SPARE_REQUESTS,
        "max_queued_requests": waiting,
        "graceful_shutdown_timeout_s": config.server.drain_seconds + _CLOSING_SECONDS,
        "ray_actor_options": {
            "num_cpus": sum(count or 1 for count in threads) or 1,
            "num_gpus": gpus,
            # An actor has threads before our code runs, which is too late for `share_one_heap`.
            "runtime_env": {"env_vars": {"MALLOC_ARENA_MAX": "1"}},
        },
        "autoscaling_config": {
            "min_replicas": options.min_replicas,
            "max_replicas": options.max_replicas,
            "target_ongoing_requests": options.target_requests or TARGET_SHARE * running,
            "upscale_delay_s": options.upscale_seconds,
            "downscale_delay_s": options.downscale_seconds,
        },
    }
    if None in threads and not gpus:
        # Without `threads` a backend computes on every core, whatever Ray has reserved for it.
        settings["max_replicas_per_node"] = 1
    if options.sticky_sessions:
        settings["request_router_config"] = {"request_router_class": _SESSION_ROUTER}
    return settings


def _scheduling(entry: BackendEntry) -> LocalOptions:
    """Return a backend's scheduler settings, or the defaults if it has no scheduler of ours."""
    return entry.options if isinstance(entry.options, LocalOptions) else LocalOptions("")


def _gpus(entry: BackendEntry) -> int:
    options = _scheduling(entry)
    on_gpu = "cuda" in (entry.serving.kind.lower(), options.device.lower())
    return options.tensor_parallel_size if on_gpu else 0
