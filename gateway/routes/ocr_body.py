"""POST /v1/ocr."""

from __future__ import annotations

from gateway.http.attachments import AttachmentField
from gateway.http.fields import WireModel


class ImageUrl(WireModel):
    refused_unless = {"detail": ("auto", "high")}

    url: str


class OcrBody(WireModel):
    refused_unless = {"stream": (False,), "language": ()}
    attachments = (AttachmentField("image_url"), AttachmentField("image_url.url"))

    image_url: str | ImageUrl

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url
