"""Recognises the text in an image with RapidOCR. This runs in a child of the `Forker`."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from importlib import import_module
from typing import Any

from PIL import Image

from backends.contract.errors import RequestError
from backends.runtime.machine import usable_cpus
from backends.vision.images import decode_image

# RapidOCR enlarges the shorter side to hundreds of pixels, so a sliver would become gigabytes.
_LARGEST_ASPECT_RATIO = 8
_LONGEST_SIDE = 2000


def prepare(max_pixels: int) -> Callable[[bytes], bytes]:
    """Return the function that answers an image file with JSON."""
    return functools.partial(_answer, max_pixels=max_pixels)


def _answer(file: bytes, max_pixels: int) -> bytes:
    try:
        result = _recognise(decode_image(file, max_pixels))
    except RequestError:
        raise
    except Exception as error:
        # Only its type: a message might quote recognised text.
        result = {"failure": type(error).__name__}
    return json.dumps(result).encode()


@functools.cache
def _engine() -> Any:
    """Load RapidOCR. The zygote cannot, since ONNX Runtime's threads would not survive a fork."""
    settings = {"EngineConfig.onnxruntime.intra_op_num_threads": usable_cpus()}
    return import_module("rapidocr").RapidOCR(params=settings)


def _recognise(image: Image.Image) -> dict[str, Any]:
    width, height = image.size
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    result = _engine()(_padded(image))
    lines = []
    # Without any text, the result is of another class.
    if getattr(result, "txts", None):
        scale = (width / image.width, height / image.height)
        corners = result.boxes.clip(0, image.size) * scale
        boxes = corners.round().astype(int).tolist()
        for text, score, box in zip(result.txts, result.scores, boxes, strict=True):
            lines.append({"text": text, "confidence": round(float(score), 4), "box": box})
    text = "\n".join(line["text"] for line in lines)
    return {"text": text, "lines": lines, "width": width, "height": height}


def _padded(image: Image.Image) -> Image.Image:
    """Return the image on a white page that is not too elongated."""
    shortest_side = max(image.size) // _LARGEST_ASPECT_RATIO
    size = (max(image.width, shortest_side), max(image.height, shortest_side))
    page = Image.new("RGB", size, "white")
    page.paste(image)
    return page
