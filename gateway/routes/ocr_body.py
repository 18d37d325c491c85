"""POST /v1/ocr."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gateway.http.fields import WireModel


class ImageUrl(WireModel):
    refused = {"detail": ("auto", "high")}

    url: str


class OcrBody(WireModel):
    refused = {"stream": (False,), "language": ()}

    image_url: str | ImageUrl

    @classmethod
    def media_in(cls, document: dict[str, Any]) -> Iterable[str]:
        given = document.get("image_url")
        source = given.get("url") if isinstance(given, dict) else given
        return [source] if isinstance(source, str) else []

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url
