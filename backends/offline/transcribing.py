"""Transcribes a recording without a server."""

from __future__ import annotations

import io
import logging
import os
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from backends.contract.speech import DAMAGED_PACKETS, SAMPLE_RATE
from backends.isolation.cancelling import cancelled_on_leaving
from backends.speech.samples import to_samples

if TYPE_CHECKING:
    from backends.local.model import LocalModel

log = logging.getLogger("tidemill.model")

Audio: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO | ArrayLike
# Filters may overshoot the full scale of one, but not by so much.
_LOUDEST = 8
_PROGRESS_AFTER_SECONDS = 2
_BAR = "{percentage:3.0f}%|{bar}| {n:.0f} of {total:.0f} s of sound [{elapsed}<{remaining}]"


def audio_file(audio: Audio) -> bytes:
    """Return a file's bytes, given those, its path, the open file, or floats at 16 kHz."""
    if isinstance(audio, io.BufferedIOBase):
        return audio.read()
    if isinstance(audio, bytes):
        return audio
    if isinstance(audio, str | os.PathLike):
        try:
            return Path(audio).read_bytes()
        except OSError as error:
            raise RequestError(f"cannot read {audio}: {error.strerror}", param="file") from error
    return _wav_of(np.asarray(audio))


def _wav_of(values: np.ndarray[Any, Any]) -> bytes:
    if values.ndim != 1 or values.dtype.kind != "f" or not (np.abs(values) <= _LOUDEST).all():
        floats = f"one channel of floats from -1 to 1, at {SAMPLE_RATE} Hz"
        message = f"audio must be a path, a binary file or its bytes, or {floats}"
        raise RequestError(message, param="file")
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(2)
        wav.setframerate(SAMPLE_RATE)
        wav.writeframes(to_samples(values).tobytes())
    return file.getvalue()


def transcribe(model: LocalModel, request: GenerationRequest, *, progress: bool) -> Iterator[Delta]:
    """Yield a transcription's deltas. With `progress`, a long one shows a bar."""
    # After Ctrl-C, leaving stops the encoder's thread.
    with cancelled_on_leaving() as raise_if_cancelled:
        recording, receipts = model.start_transcription(request, raise_if_cancelled)
        if DAMAGED_PACKETS in request.sender.ignored.names:
            log.warning("Parts of the recording are damaged, and count as silence")
        with _progress_bar(recording.duration, is_shown=progress) as bar:
            while not recording.is_finished:
                for delta in recording.advance():
                    assert delta.speech is not None
                    bar.update(delta.speech.position - bar.n)
                    yield receipts.stamped(delta)


def _progress_bar(seconds: float, *, is_shown: bool) -> tqdm[Any]:
    return tqdm(total=seconds, delay=_PROGRESS_AFTER_SECONDS, disable=not is_shown, bar_format=_BAR)
