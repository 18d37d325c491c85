"""POST /v1/audio/transcriptions and /v1/audio/translations"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, field_validator

from backends.contract.errors import RequestError
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.contract.speech import Transcription
from backends.contract.speech_formats import TEXT_FORMATS
from gateway.dialects.openai.audio_encoder import TranscriptionEncoder
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.http.documents import Json
from gateway.http.fields import WireModel, unsupported
from gateway.serving.job import Job

_SAMPLING = {
    "temperature",
    "seed",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
}
_OFF = ("false", "False", "0")


def _listed(value: Any) -> Any:
    """Make a list of a field that was sent once, and without brackets."""
    return [value] if isinstance(value, str) else value


class AudioBody(WireModel):
    """A form, whose values all come as text."""

    model_config = ConfigDict(strict=False)
    refused_unless = {
        "chunking_strategy": ("auto",),
        "keywords": (),
        "hotwords": (),
        "known_speaker_names": (),
        "known_speaker_references": (),
        "max_completion_tokens": (),
        "n": ("1",),
        "best_of": ("1",),
        "beam_size": ("1",),
        "use_beam_search": _OFF,
        "length_penalty": ("1", "1.0"),
        "vllm_xargs": (),
        "max_tokens": (),
        # Of whisper.cpp's and faster-whisper's servers.
        "translate": _OFF,
        "task": ("transcribe",),
        "word_timestamps": _OFF,
        "offset_t": ("0",),
        "duration": ("0",),
    }
    reported_unless = {"stream_include_usage": (), "stream_continuous_usage_stats": ()}

    file: bytes
    model: str | None = None
    language: str | None = None
    languages: Annotated[list[str], BeforeValidator(_listed)] = []
    to_language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    timestamp_granularities: Annotated[
        list[Literal["segment", "word"]], BeforeValidator(_listed)
    ] = []
    include: Annotated[list[Literal["logprobs"]], BeforeValidator(_listed)] = []
    stream: bool = False
    temperature: float | None = None
    seed: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None

    @classmethod
    def respelled(cls, document: Json) -> Json:
        # An object is sent as `name[key]`, and an empty field is a form's null.
        given = {name: value for name, value in document.items() if value != ""}
        fields = {name.partition("[")[0]: value for name, value in given.items()}
        return fields | {name: value for name, value in given.items() if "[" not in name}

    @field_validator("file", mode="before")
    @classmethod
    def _require_upload(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise RequestError("file must be an upload, as in curl's -F file=@a.mp3", param="file")
        return value

    def spoken_languages(self) -> tuple[str, ...]:
        if self.language and self.languages:
            raise RequestError("send language or languages, not both", param="languages")
        # whisper.cpp's word for detecting it.
        if self.language in (None, "auto"):
            return tuple(self.languages)
        return (self.language,)

    def check_format(self) -> None:
        """Refuse what the `response_format` has no place for."""
        response_format = self.response_format
        if self.timestamp_granularities and response_format != "verbose_json":
            message = "timestamp_granularities needs the response_format verbose_json"
            raise RequestError(message, param="timestamp_granularities")
        if self.include and response_format in TEXT_FORMATS:
            raise RequestError("logprobs need the response_format json", param="include")
        if self.stream and response_format in ("srt", "vtt"):
            message = f"{response_format} cannot be streamed; verbose_json streams the segments"
            raise RequestError(message, param="stream")


def parse_audio(body: AudioBody, context: ParseContext, *, translates: bool) -> ParsedRequest:
    body.check_format()
    if body.to_language and not (translates and body.to_language.lower() == "en"):
        raise unsupported("to_language", "; use /v1/audio/translations, which writes English")
    transcription = Transcription(
        body.file,
        translates=translates,
        languages=body.spoken_languages(),
        needs_segments=body.response_format not in ("json", "text"),
        needs_words="word" in body.timestamp_granularities,
        is_streamed=body.stream,
    )
    request = GenerationRequest(
        [body.prompt],
        SamplingParams.parse(**body.model_dump(include=_SAMPLING)),
        logprobs=0 if body.include else None,
        transcription=transcription,
    )
    encoder = TranscriptionEncoder(
        context.progress,
        body.response_format,
        translates=translates,
        with_words=transcription.needs_words,
        with_logprobs=bool(body.include),
    )
    return ParsedRequest(Job(body.model, [request]), encoder, streams=body.stream)
