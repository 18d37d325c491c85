"""Decodes each image or video in a process of its own: codecs are native code, and can crash."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable
from functools import partial

from PIL import Image

from backends.contract.errors import RequestError
from backends.isolation.forker import ChildEndedError, Forker
from backends.vision.images import decode_image
from backends.vision.limits import MediaLimits
from backends.vision.video import Clip, sample_video

# Of each kind. A decoded image can take hundreds of megabytes until it is scaled down.
_AT_ONCE = 2
_BASE_BYTES, _BYTES_PER_PIXEL = 2 << 30, 40


class MediaDecoder:
    def __init__(self, limits: MediaLimits) -> None:
        memory = _BASE_BYTES + _BYTES_PER_PIXEL * limits.pixels
        self._forker = Forker(__name__, lambda: limits, memory)
        # A video has its own limit on the clock; FFmpeg may use every core until then.
        self._cpu_seconds = 1 + limits.video_seconds * (os.cpu_count() or 1)
        self.turns = {kind: threading.Semaphore(_AT_ONCE) for kind in ("image", "video")}

    def decode(self, kind: str, data: bytes, check_wanted: Callable[[], None]) -> Clip:
        """An image is a clip of one frame."""
        child = self._forker.fork()
        try:
            reply = child.ask((kind, data), self._cpu_seconds, check_wanted)
        except ChildEndedError as error:
            cause = "took too long" if error.out_of_time else "failed"
            raise RequestError(f"decoding the file {cause}") from None
        finally:
            child.close()
        start, frames = reply.index(b"\n") + 1, []
        sizes, times = json.loads(reply[:start])
        for width, height in sizes:
            pixels = memoryview(reply)[start : (start := start + 3 * width * height)]
            frames.append(Image.frombytes("RGB", (width, height), pixels))
        return Clip(frames, times)

    def close(self) -> None:
        self._forker.close()


def _answer(limits: MediaLimits, question: tuple[str, bytes]) -> bytes:
    kind, data = question
    if kind == "image":
        clip = Clip([decode_image(data, limits.pixels)], [0])
    else:
        clip = sample_video(data, limits)
    header = json.dumps([[frame.size for frame in clip.frames], clip.times]) + "\n"
    return b"".join([header.encode(), *(frame.tobytes() for frame in clip.frames)])


def prepare(limits: MediaLimits) -> Callable[[tuple[str, bytes]], bytes]:
    return partial(_answer, limits)
