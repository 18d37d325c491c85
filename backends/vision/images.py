"""Decodes an image as a viewer would show it."""

from __future__ import annotations

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image

from backends.contract.errors import RequestError

# Pillow knows dozens more, among them one that runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
# What undoes each EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        message = f"{width} by {height} exceeds the limit of {max_pixels} pixels (media.pixels)"
        raise RequestError(message)


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """Return an image, or an animation's first frame, as upright RGB on a white background."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            check_pixels(image.width, image.height, max_pixels)
            return _as_rgb(_upright(image))
    except RequestError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        most = min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or max_pixels))
        raise RequestError(f"the image exceeds the limit of {most} pixels (media.pixels)") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise RequestError(f"the file is broken, or is none of {', '.join(_FORMATS)}") from error


def _upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Pillow's `exif_transpose` would fail on any damaged tag."""
    image.load()
    turn = None
    with contextlib.suppress(Exception):
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255, which leaves such an image white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
