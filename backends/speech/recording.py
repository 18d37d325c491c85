"""Turns one recording into deltas: a first, one for each window, and a last one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from backends.contract.output import Delta, TokenInfo, Usage, join_deltas
from backends.contract.request import GenerationRequest
from backends.contract.speech import SAMPLE_RATE, Segment, Speech
from backends.speech.encoder import AudioEncoder
from backends.speech.loudness import PAUSE_TICKS, TICKS_PER_SECOND
from backends.speech.reader import WindowReader, WindowResult
from backends.speech.readings import Phrase
from backends.speech.samples import Samples
from backends.speech.windows import Window, windows_of

# More windows in a step save little, since each reads keys and values of its own.
_LARGEST_BATCH = 8


class Recording:
    """A transcription under way. Between two batches it holds no slot and no thread."""

    def __init__(
        self,
        samples: Samples,
        request: GenerationRequest,
        reader: WindowReader,
        encoder: AudioEncoder,
        raise_if_cancelled: Callable[[], None],
    ) -> None:
        assert request.transcription is not None
        self.duration = len(samples) / SAMPLE_RATE
        self.is_finished = False
        self._reader = reader
        self._encoder = encoder
        self._raise_if_cancelled = raise_if_cancelled
        self._sender = request.sender
        self._needs_logprobs = request.logprobs is not None
        self._uncut = windows_of(samples, encoder.window_ticks)
        self._waiting: deque[Window] = deque()
        self._batch_size = 1 if request.transcription.is_streamed else _LARGEST_BATCH
        self._usage = Usage()
        self._language = ""
        self._has_text = False

    def tokens_worked(self) -> int:
        return self._reader.tokens_worked

    def first_delta(self) -> Delta:
        """Return a delta that tells only the duration, so that progress can be shown."""
        return Delta(speech=Speech(self.duration, position=0.0))

    def advance(self) -> list[Delta]:
        """Transcribe the next batch of windows, and return their deltas. It blocks."""
        waiting = self._waiting
        waiting.extend(islice(self._uncut, self._batch_size - len(waiting)))
        if not waiting:
            self.is_finished = True
            speech = Speech(self.duration, self.duration, self._language)
            return [Delta(finish_reason="stop", usage=replace(self._usage), speech=speech)]
        client = self._sender.tenant or self._sender.request_id
        with self._encoder.slots(client, len(waiting), self._raise_if_cancelled) as slots:
            results = self._reader.read([waiting.popleft() for _ in slots], slots)
        self._batch_size = min(2 * self._batch_size, _LARGEST_BATCH)
        return [self._delta_with_rest(result) for result in results]

    def _delta_with_rest(self, result: WindowResult) -> Delta:
        deltas = [self._delta(result)]
        while result.rest:
            result = result.rest
            deltas.append(self._delta(result))
        return join_deltas(deltas)

    def _delta(self, result: WindowResult) -> Delta:
        self._usage.prompt_tokens += result.usage.prompt_tokens
        self._usage.completion_tokens += result.usage.completion_tokens
        segments = _segments(result)
        text = "".join(segment.text for segment in segments)
        if not self._has_text:
            text = text.lstrip()
        if text:
            self._has_text = True
            self._language = self._reader.vocabulary.language_names[result.language]
        tokens = _text_tokens(result) if self._needs_logprobs else []
        self._sender.allowance.hold_scores(len(tokens))
        position = result.window.end_seconds
        speech = Speech(self.duration, position, self._language, segments, result.words)
        return Delta(text=text, tokens=tokens, usage=replace(self._usage), speech=speech)


def _segments(result: WindowResult) -> list[Segment]:
    reading = result.reading
    if reading is None:
        return []
    window = result.window
    segments = []
    for phrase in result.phrases:
        segment = Segment(
            seek=window.start * 100 // TICKS_PER_SECOND,
            start=window.seconds_at(_start_of(phrase, window)),
            end=window.seconds_at(phrase.end),
            text=reading.vocabulary.text_of(phrase.ids),
            tokens=phrase.ids,
            temperature=reading.temperature,
            avg_logprob=reading.avg_logprob,
            compression_ratio=reading.compression_ratio,
            no_speech_prob=result.no_speech_prob,
        )
        if segment.text.strip():
            segments.append(segment)
    return segments


def _start_of(phrase: Phrase, window: Window) -> int:
    """Move a start past a long quiet: the model must put a window's first within a second."""
    loud = window.loudness.loud_ticks()
    within = loud[(phrase.start <= loud) & (loud < phrase.end)]
    if len(within) and within[0] - phrase.start > TICKS_PER_SECOND:
        return int(within[0]) - PAUSE_TICKS
    return phrase.start


def _text_tokens(result: WindowResult) -> list[TokenInfo]:
    if result.reading is None:
        return []
    vocabulary = result.reading.vocabulary
    return [
        TokenInfo(token.id, vocabulary.tokenizer.token_bytes(token.id), token.logprob)
        for phrase in result.phrases
        for token in phrase.tokens
        if token.id < vocabulary.end
    ]
