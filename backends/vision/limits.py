"""The `media` table of a backend's config."""

from __future__ import annotations

from dataclasses import dataclass

from backends.settings import check_minimums, limit


@dataclass(frozen=True)
class MediaLimits:
    images: int = limit(16, 0)
    image_bytes: int = limit(20 << 20)
    pixels: int = limit(50_000_000)
    videos: int = limit(1, 0)
    video_bytes: int = limit(100 << 20)
    video_frames: int = limit(16)

    def __post_init__(self) -> None:
        check_minimums(self)
