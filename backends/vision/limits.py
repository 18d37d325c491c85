"""The `media` table of a backend's config."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass

from backends.contract.errors import RequestError, StartupError
from backends.contract.settings import check_minimums, limit

SIZE_KEYS = "media.image_bytes, or for a video media.video_bytes, or for a PDF media.pdf_bytes"


@dataclass(frozen=True)
class MediaLimits:
    """Bounds on a request's images, videos and PDFs. `docs/vision.md` and `pdf.md` explain them."""

    images: int = limit(16, 0)
    image_bytes: int = limit(20 << 20)
    pixels: int = limit(50_000_000)
    videos: int = limit(1, 0)
    video_bytes: int = limit(100 << 20)
    video_frames: int = limit(16)
    video_seconds: float = limit(30.0, 0.001)
    pdfs: int = limit(16, 0)
    pdf_bytes: int = limit(32 << 20)
    pdf_pages: int = limit(600)
    # Of all of a request's PDFs together.
    pdf_text_bytes: int = limit(4 << 20)
    pdf_seconds: float = limit(20.0, 0.001)
    pdf_cache_bytes: int = limit(64 << 20, 0)
    fetch_seconds: float = limit(15.0, 0.001)
    redirects: int = limit(3, 0)
    # Networks that URLs may reach although they are not global, such as "10.1.0.0/16".
    allowed_networks: tuple[str, ...] = ()
    # Requests whose media are being read or encoded, or wait for that.
    requests: int = limit(64)
    cache_bytes: int = limit(256 << 20, 0)
    ocr_seconds: float = limit(30.0, 0.001)
    # `docs/speech.md` explains these two.
    audio_seconds: int = limit(2 * 3600)
    audio_windows: int = limit(16)

    def __post_init__(self) -> None:
        check_minimums(self)
        for network in self.allowed_networks:
            try:
                ipaddress.ip_network(network)
            except ValueError as error:
                raise StartupError(f"allowed_networks: {error}") from error

    def check_pdf_text(self, size: int) -> None:
        if size > self.pdf_text_bytes:
            most = f"{self.pdf_text_bytes} bytes (media.pdf_text_bytes)"
            raise RequestError(f"the text of the request's PDFs exceeds the limit of {most}")
