"""Asks an upstream server for a transcription."""

from __future__ import annotations

import math
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from dataclasses import dataclass
from typing import Any

from backends.contract.errors import BadGatewayError
from backends.contract.json_text import parse_json_text
from backends.contract.output import Delta, TokenInfo, Usage
from backends.contract.request import GenerationRequest
from backends.contract.sampling import TUNING_FIELDS
from backends.contract.speech import Segment, Speech, Word
from backends.upstream.json_values import checked, field, optional
from backends.upstream.lines import DONE
from backends.upstream.receipts import receipt_in
from backends.upstream.replies import upstream_error
from backends.upstream.requests import refuse_unknown, without_nulls

# As our own encoder counts them.
_TOKENS_PER_SECOND = 50
# That of an MP3, for a server that does not tell the duration.
_USUAL_BYTES_PER_SECOND = 16_000
_MALFORMED = "the upstream server sent a malformed transcription"
# OpenAI tells formats by a file's name. These are by the bytes at the start, or after its size.
_ENDINGS = {
    b"RIFF": "wav",
    b"fLaC": "flac",
    b"OggS": "ogg",
    b"\x1aE\xdf\xa3": "webm",
    b"ftyp": "m4a",
}


@dataclass(frozen=True)
class SpeechForm:
    path: str
    fields: dict[str, Any]
    # Its name and its bytes.
    file: tuple[str, bytes]


def speech_form(
    request: GenerationRequest, extensions: Collection[str] | None, *, is_tidemill: bool
) -> SpeechForm:
    """Return what to send. Only a tidemill is asked for a stream, since its events have times."""
    settings = request.transcription
    assert settings is not None
    sampling = request.sampling
    extra = without_nulls({name: getattr(sampling, name) for name in (*TUNING_FIELDS, "seed")})
    fields = {"prompt": request.prompts[0] or None, "temperature": extra.pop("temperature", None)}
    if len(settings.languages) == 1:
        fields["language"] = settings.languages[0]
    elif settings.languages:
        extra["languages[]"] = list(settings.languages)
    if extensions is not None:
        refuse_unknown(extra.keys() - set(extensions))
    if settings.needs_segments:
        fields["response_format"] = "verbose_json"
    if settings.needs_words:
        fields["timestamp_granularities[]"] = ["segment", "word"]
    if request.logprobs is not None:
        fields["include[]"] = ["logprobs"]
    if is_tidemill:
        fields["stream"] = "true"
        if sampling.temperature:
            # So that a twin can go on with it.
            extra["seed"] = request.seed_of(0)

    audio = settings.audio
    ending = _ENDINGS.get(audio[:4]) or _ENDINGS.get(audio[4:8]) or "mp3"
    path = "audio/translations" if settings.translates else "audio/transcriptions"
    return SpeechForm(path, without_nulls(fields) | extra, (f"audio.{ending}", audio))


def read_whole(body: bytes, request: GenerationRequest) -> Delta:
    """Return the one delta of a reply that was not streamed."""
    settings = request.transcription
    assert settings is not None
    try:
        reply = parse_json_text(body)
        delta = _delta(reply, checked(checked(reply, dict).get("text"), str))
    except ValueError as error:
        raise BadGatewayError(_MALFORMED) from error
    wanted = {
        "segments": settings.needs_segments,
        "words": settings.needs_words,
        "logprobs": request.logprobs is not None,
    }
    for name, is_wanted in wanted.items():
        if is_wanted and delta.text.strip() and not reply.get(name):
            raise BadGatewayError(f"the upstream server gave no {name}")
    assert delta.speech is not None
    seconds = delta.speech.duration or len(settings.audio) / _USUAL_BYTES_PER_SECOND
    delta.usage = _usage_of(seconds)
    delta.finish_reason = "stop"
    return delta


async def read_stream(events: AsyncIterator[bytes]) -> AsyncGenerator[Delta]:
    """Yield a delta for each of a tidemill's events."""
    last = Delta()
    async for data in events:
        if data == DONE:
            break
        try:
            event = parse_json_text(data)
            if field(event, "error", dict):
                raise upstream_error(502, data)
            if field(event, "type", str) == "transcript.text.done":
                ending = Delta(finish_reason="stop", usage=_usage(event), speech=_ended(last))
                ending.receipt = receipt_in(event)
                yield ending
                return
            last = _delta(event, field(event, "delta", str))
        except ValueError as error:
            raise BadGatewayError(_MALFORMED) from error
        assert last.speech is not None
        # Until the last event tells, so that a client who leaves has paid.
        last.usage = _usage_of(last.speech.position)
        yield last
    raise BadGatewayError("the upstream server's stream ended before the transcription did")


def _usage_of(seconds: float) -> Usage:
    return Usage(prompt_tokens=round(seconds * _TOKENS_PER_SECOND))


def _ended(last: Delta) -> Speech:
    if last.speech is None:
        raise ValueError("no event before the last")
    return Speech(last.speech.duration, last.speech.duration, last.speech.language)


def _usage(event: Any) -> Usage:
    usage = field(event, "usage", dict)
    return Usage(field(usage, "input_tokens", int), field(usage, "output_tokens", int))


def _delta(node: Any, text: str) -> Delta:
    # vLLM writes the duration as text.
    given = node.get("duration") or field(node, "usage", dict).get("seconds") or 0
    duration = checked(float(given) if isinstance(given, str) else given, float)
    position = field(node, "position", float)
    if not (0 <= duration < math.inf and 0 <= position < math.inf):
        raise ValueError("a time is out of range")
    speech = Speech(
        duration,
        position=position,
        language=field(node, "language", str),
        segments=[_segment(entry) for entry in field(node, "segments", list)],
        words=[_word(entry) for entry in field(node, "words", list)],
    )
    tokens = [_token(entry) for entry in field(node, "logprobs", list)]
    return Delta(text=text, tokens=tokens, speech=speech)


def _segment(entry: Any) -> Segment:
    return Segment(
        seek=field(entry, "seek", int),
        start=checked(entry.get("start"), float),
        end=checked(entry.get("end"), float),
        text=field(entry, "text", str),
        tokens=[checked(token, int) for token in field(entry, "tokens", list)],
        temperature=optional(entry.get("temperature"), float),
        avg_logprob=optional(entry.get("avg_logprob"), float),
        compression_ratio=optional(entry.get("compression_ratio"), float),
        no_speech_prob=optional(entry.get("no_speech_prob"), float),
    )


def _word(entry: Any) -> Word:
    text = field(entry, "word", str)
    return Word(text, checked(entry.get("start"), float), checked(entry.get("end"), float))


def _token(entry: Any) -> TokenInfo:
    spelling = bytes(checked(byte, int) for byte in field(entry, "bytes", list))
    spelling = spelling or field(entry, "token", str).encode(errors="replace")
    return TokenInfo(-1, spelling, checked(entry.get("logprob"), float))
