"""The `media` table of a backend's config."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass

from backends.contract.errors import StartupError
from backends.contract.settings import check_minimums, limit

SIZE_KEYS = "media.image_bytes, or for a video media.video_bytes"


@dataclass(frozen=True)
class MediaLimits:
    """Bounds on a request's images and videos. `docs/vision.md` explains each."""

    images: int = limit(16, 0)
    image_bytes: int = limit(20 << 20)
    pixels: int = limit(50_000_000)
    videos: int = limit(1, 0)
    video_bytes: int = limit(100 << 20)
    video_frames: int = limit(16)
    video_seconds: float = limit(30.0, 0.001)
    fetch_seconds: float = limit(15.0, 0.001)
    redirects: int = limit(3, 0)
    # Networks that URLs may reach although they are not global, such as "10.1.0.0/16".
    allowed_networks: tuple[str, ...] = ()
    # Requests whose media are being read or encoded, or wait for that.
    requests: int = limit(64)
    cache_bytes: int = limit(256 << 20, 0)
    ocr_seconds: float = limit(30.0, 0.001)

    def __post_init__(self) -> None:
        check_minimums(self)
        for network in self.allowed_networks:
            try:
                ipaddress.ip_network(network)
            except ValueError as error:
                raise StartupError(f"allowed_networks: {error}") from error
