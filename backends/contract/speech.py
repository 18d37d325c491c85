"""What is asked of a speech model, and the parts of its answer. Times are in seconds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

SAMPLE_RATE = 16_000
# Among the ignored fields, it says that parts of a file could not be decoded.
DAMAGED_PACKETS = "file.damaged_packets"


@dataclass(frozen=True)
class Transcription:
    """A recording to write down. The request's one prompt is text that guides the spelling."""

    # The bytes of an audio file.
    audio: bytes = field(repr=False)
    # Whether to write English, whatever is spoken.
    translates: bool = False
    # The languages that may be spoken, by code or by English name. Without any, all may.
    languages: tuple[str, ...] = ()
    # Whether the reply shows segments, which not every remote server gives.
    needs_segments: bool = False
    needs_words: bool = False
    # Whether the first text should come early, at some cost to the whole.
    is_streamed: bool = False


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    """A phrase with its times, under OpenAI's names. The last four describe its whole window."""

    # Where its window starts, in hundredths of a second.
    seek: int
    start: float
    end: float
    text: str
    tokens: Sequence[int]
    # A remote server may not tell these.
    temperature: float | None
    avg_logprob: float | None
    compression_ratio: float | None
    no_speech_prob: float | None


@dataclass(frozen=True)
class Speech:
    """What a delta adds to a transcription besides its text, and how far that has come."""

    duration: float
    # The recording has been transcribed up to this time.
    position: float
    # Its English name, or "" while nothing has been heard.
    language: str = ""
    segments: Sequence[Segment] = ()
    words: Sequence[Word] = ()


def join_speech(parts: Sequence[Speech]) -> Speech:
    last = parts[-1]
    segments = [segment for part in parts for segment in part.segments]
    words = [word for part in parts for word in part.words]
    return Speech(last.duration, last.position, last.language, segments, words)
