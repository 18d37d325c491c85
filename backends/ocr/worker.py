"""The process that recognises text. It ends when its input closes.

A question is a line `SIZE MAX_PIXELS` and then an image file; an answer is a line of JSON.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from importlib import import_module
from typing import Any

from PIL import Image

from backends.contract.errors import RequestError
from backends.runtime.machine import usable_cpus
from backends.vision.images import decode_image

# RapidOCR enlarges the shorter side to hundreds of pixels, so a sliver would become gigabytes.
_MOST_ELONGATED = 8
_LONGEST_SIDE = 2000


def _recognise(engine: Any, image: Image.Image) -> dict[str, Any]:
    width, height = image.size
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    least = max(image.size) // _MOST_ELONGATED
    page = Image.new("RGB", (max(image.width, least), max(image.height, least)), "white")
    page.paste(image)
    found = engine(page)
    lines = []
    # Without any text, the result is of another class.
    if getattr(found, "txts", None):
        corners = found.boxes.clip(0, image.size) * (width / image.width, height / image.height)
        boxes = corners.round().astype(int).tolist()
        for text, score, box in zip(found.txts, found.scores, boxes, strict=True):
            lines.append({"text": text, "confidence": round(float(score), 4), "box": box})
    text = "\n".join(line["text"] for line in lines)
    return {"text": text, "lines": lines, "width": width, "height": height}


def main() -> None:
    for each in (signal.SIGINT, signal.SIGHUP):  # The server decides when to stop.
        signal.signal(each, signal.SIG_IGN)
    # Whatever a library prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    threads = {"EngineConfig.onnxruntime.intra_op_num_threads": usable_cpus()}
    engine = import_module("rapidocr").RapidOCR(params=threads)
    while header := sys.stdin.buffer.readline():
        size, max_pixels = map(int, header.split())
        try:
            answer = _recognise(engine, decode_image(sys.stdin.buffer.read(size), max_pixels))
        except RequestError as error:
            answer = {"refusal": str(error)}
        except Exception as error:
            # Only its kind: a message might quote recognised text.
            answer = {"failure": type(error).__name__}
        answers.write(json.dumps(answer) + "\n")


if __name__ == "__main__":
    main()
