"""Writes a transcription in OpenAI's formats, for the server, the command line and `Engine`."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import Any

from backends.contract.output import Delta
from backends.contract.speech import Segment, Speech

# Those that are no JSON, with their media types.
TEXT_FORMATS = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
FORMATS = ("json", "verbose_json", *TEXT_FORMATS)


def as_text(result: Delta, text_format: str) -> str:
    """Return a whole transcription in one of `TEXT_FORMATS`."""
    assert result.speech is not None
    if text_format == "text":
        return f"{result.text}\n"
    segments = result.speech.segments
    return _subrip(segments) if text_format == "srt" else _web_vtt(segments)


def as_verbose_json(result: Delta, *, with_words: bool) -> dict[str, Any]:
    assert result.speech is not None
    return {"text": result.text, **verbose_fields(result.speech, with_words=with_words)}


def verbose_fields(speech: Speech, *, with_words: bool, first_id: int = 0) -> dict[str, Any]:
    """Return what `verbose_json` has beside the text."""
    numbered = enumerate(speech.segments, first_id)
    fields: dict[str, Any] = {
        "language": speech.language,
        "duration": speech.duration,
        "segments": [{"id": number, **vars(segment)} for number, segment in numbered],
    }
    if with_words:
        fields["words"] = [dict(vars(word)) for word in speech.words]
    return fields


def _subrip(segments: Sequence[Segment]) -> str:
    cues = []
    for number, segment in enumerate(segments, 1):
        # The format has no escapes, and an arrow would start another cue.
        text = _one_line(segment.text).replace("-->", "→")
        cues.append(f"{number}\n{_timing(segment, ',')}\n{text}\n\n")
    return "".join(cues)


def _web_vtt(segments: Sequence[Segment]) -> str:
    cues = []
    for segment in segments:
        text = html.escape(_one_line(segment.text), quote=False)
        cues.append(f"{_timing(segment, '.')}\n{text}\n\n")
    return "WEBVTT\n\n" + "".join(cues)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _timing(segment: Segment, decimal_mark: str) -> str:
    return f"{_clock(segment.start, decimal_mark)} --> {_clock(segment.end, decimal_mark)}"


def _clock(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
