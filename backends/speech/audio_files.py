"""Decodes each audio file in a process of its own: codecs are native code, and can crash."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import av
import numpy as np

from backends.contract.errors import RequestError
from backends.contract.speech import SAMPLE_RATE
from backends.isolation.forker import ChildEndedError, Forker
from backends.speech.samples import Samples, to_samples

# FFmpeg also knows playlists, which would have it open files and URLs of the client's choice.
_CONTAINERS = {
    "format_whitelist": "wav,aiff,mp3,aac,mov,flac,ogg,matroska,mpeg",
    "protocol_whitelist": "none",
}
_AT_ONCE = 2
# A child's limits: a base, and a part for each second that a recording may last.
_BASE_BYTES = 2 << 30
_BYTES_PER_SECOND = 4 * 2 * SAMPLE_RATE
_BASE_CPU_SECONDS = 10
_CPU_SECONDS_PER_SECOND = 0.02


class AudioDecoder:
    """Forks a child for each file, with limits on its memory and CPU time."""

    def __init__(self, most_seconds: int) -> None:
        memory = _BASE_BYTES + _BYTES_PER_SECOND * most_seconds
        self._forker = Forker(__name__, lambda: most_seconds, memory)
        self._cpu_seconds = _BASE_CPU_SECONDS + _CPU_SECONDS_PER_SECOND * most_seconds
        self._turns = threading.Semaphore(_AT_ONCE)

    def decode(self, data: bytes, raise_if_cancelled: Callable[[], None]) -> Samples:
        with self._turns:
            raise_if_cancelled()
            child = self._forker.fork()
            try:
                reply = child.ask(data, self._cpu_seconds, raise_if_cancelled)
            except ChildEndedError as error:
                cause = "took too long" if error.out_of_time else "failed"
                raise RequestError(f"decoding the file {cause}", param="file") from None
            finally:
                child.close()
        return np.frombuffer(reply, np.int16)

    def close(self) -> None:
        self._forker.close()


def prepare(most_seconds: int) -> Callable[[bytes], bytes]:
    """Return the function that a `Forker`'s child answers with."""
    return partial(decode_audio, most_seconds=most_seconds)


def decode_audio(data: bytes, most_seconds: int) -> bytes:
    """Return the `Samples` of a file's first audio stream, as bytes."""
    try:
        with _open(data) as container:
            if not container.streams.audio:
                raise RequestError("the file has no sound", param="file")
            _check_duration(_seconds_of_packets(container), most_seconds)
        with _open(data) as container:
            return _samples(container, most_seconds)
    except (av.FFmpegError, ValueError) as error:
        message = "the file is no WAV, MP3, M4A, FLAC, Ogg or WebM recording, or is broken"
        raise RequestError(message, param="file") from error


def _open(data: bytes) -> Any:
    return av.open(io.BytesIO(data), "r", container_options=_CONTAINERS, metadata_errors="ignore")


def _check_duration(seconds: float, most_seconds: int) -> None:
    if seconds > most_seconds:
        limit = f"{most_seconds} seconds (media.audio_seconds)"
        raise RequestError(f"the recording is longer than the limit of {limit}", param="file")


def _seconds_of_packets(container: Any) -> float:
    """Add up the packets' durations. Headers often lack the total, and decoding takes long."""
    stream = container.streams.audio[0]
    ticks = sum(packet.duration or 0 for packet in container.demux(stream))
    return float(ticks * stream.time_base)


def _samples(container: Any, most_seconds: int) -> bytes:
    # FFmpeg's own downmix needs to know where each loudspeaker stands, so we take the mean.
    resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
    samples = bytearray()

    def append(frame: Any) -> None:
        for resampled in resampler.resample(frame):
            by_channel = resampled.to_ndarray().reshape(resampled.samples, -1)
            samples.extend(to_samples(by_channel.mean(axis=1)).data)
        # Packets may hold more than they say.
        _check_duration(len(samples) / (2 * SAMPLE_RATE), most_seconds)

    for frame in container.decode(audio=0):
        append(frame)
    append(None)
    if not samples:
        raise RequestError("the file has no sound", param="file")
    return bytes(samples)
