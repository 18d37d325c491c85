"""Samples a video's frames evenly, decoding only what leads up to them."""

from __future__ import annotations

import io
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from PIL import Image

from backends.contract.errors import RequestError
from backends.vision.images import check_pixels
from backends.vision.limits import MediaLimits

# FFmpeg also knows playlists, which would have it open files and URLs of the client's choice.
_CONTAINERS = {"format_whitelist": "mov,matroska", "protocol_whitelist": "none"}
_LONGEST_KEPT = 2048


@dataclass(frozen=True)
class Clip:
    frames: list[Image.Image]
    # In seconds from the first frame.
    times: list[float]


def sample_video(data: bytes, limits: MediaLimits) -> Clip:
    deadline = time.monotonic() + limits.video_seconds

    def check() -> None:
        if time.monotonic() > deadline:
            message = f"decoding took longer than the limit of {limits.video_seconds:g} seconds"
            message += " (media.video_seconds)"
            raise RequestError(message)

    # Opening already decodes a little, and frames may be larger than their header says.
    decoding = {"max_pixels": str(min(2 * limits.pixels, 2**31 - 1))}
    try:
        with av.open(
            io.BytesIO(data),
            "r",
            options=decoding,
            container_options=_CONTAINERS,
            metadata_errors="ignore",
        ) as container:
            stream = container.streams.video[0]
            check_pixels(stream.codec_context.width, stream.codec_context.height, limits.pixels)
            stream.codec_context.options = dict(decoding)
            return _sample(container, stream, limits, check)
    except RequestError:
        raise
    except Exception as error:  # FFmpeg's errors, and whatever a file without frames leads to.
        message = (
            f"the file is no MP4, MOV, WebM or MKV video, is broken, "
            f"or exceeds the limit of {limits.pixels} pixels (media.pixels)"
        )
        raise RequestError(message) from error


def _sample(container: Any, stream: Any, limits: MediaLimits, check: Callable[[], None]) -> Clip:
    stamps, keyframes = _index(container, stream, check)
    picks = np.linspace(0, len(stamps) - 1, min(limits.video_frames, len(stamps))).round()
    frames, times = [], []
    decoded: Iterator[Any] = iter(())
    position = None
    for wanted in (stamps[int(pick)] for pick in picks):
        if position is not None and position >= wanted:
            continue
        keyframe = keyframes[max(0, bisect_right(keyframes, wanted) - 1)]
        if position is None or keyframe > position:
            container.seek(keyframe, stream=stream)
            decoded = container.decode(stream)
        for frame in decoded:
            check()
            check_pixels(frame.width, frame.height, limits.pixels)
            if (position := frame.pts) >= wanted:
                frames.append(_upright(frame))
                times.append(float((position - stamps[0]) * stream.time_base))
                break
    if not frames:
        raise RequestError("the video has no frame that can be decoded")
    return Clip(frames, times)


def _index(container: Any, stream: Any, check: Callable[[], None]) -> tuple[list[int], list[int]]:
    """The time stamps of all frames and of the keyframes. Headers often lack or misstate the
    count of frames; reading the packets is cheap."""
    stamps, keyframes = set(), []
    for packet in container.demux(stream):
        check()
        if packet.pts is None:
            continue
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        if not packet.is_discard:
            stamps.add(packet.pts)
    return sorted(stamps), sorted(keyframes)


def _upright(frame: Any) -> Image.Image:
    image: Image.Image = frame.to_image()
    image.thumbnail((_LONGEST_KEPT, _LONGEST_KEPT))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
