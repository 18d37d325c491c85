"""Takes windows through Whisper's stages together: encode, listen, read, and time the words.

A window's result depends on its samples and on the recording's language, never on its batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import RequestError
from backends.contract.output import Usage
from backends.contract.request import GenerationRequest
from backends.contract.sampling import NEUTRAL
from backends.contract.speech import Word
from backends.models import portable
from backends.models.encoder import NamedRows
from backends.models.ops import CrossAttention
from backends.runtime.cross_cache import CrossSource
from backends.runtime.sequence_context import SequenceContext, noise_key
from backends.speech.alignment import timed_words, token_starts
from backends.speech.model import SpeechModel
from backends.speech.passes import Pass, run_passes
from backends.speech.readings import (
    NO_SPEECH_THRESHOLD,
    TEMPERATURES,
    Phrase,
    Reading,
    best_of,
    is_noise,
)
from backends.speech.windows import Window

_SURE_OF_LANGUAGE = 0.8
# It bounds what one window can cost.
_MOST_RESTS = 2


@dataclass(eq=False)
class WindowResult:
    """What the stages have found out about one window."""

    window: Window
    slot: int
    usage: Usage = field(default_factory=Usage)
    # For each alignment head, as [tick, dimension].
    keys: Sequence[NDArray[np.float32]] = ()
    no_speech_prob: float = 0.0
    language: str = ""
    language_prob: float = 0.0
    # None if it has no speech.
    reading: Reading | None = None
    phrases: Sequence[Phrase] = ()
    words: Sequence[Word] = ()
    # For the end of the window, if the phrases stop short of that.
    rest: WindowResult | None = None
    # How many times in a row its sound has been such a rest.
    depth: int = 0

    @property
    def may_be_silent(self) -> bool:
        return self.no_speech_prob > NO_SPEECH_THRESHOLD

    @property
    def is_noise(self) -> bool:
        return is_noise(self.window, self.no_speech_prob)

    @property
    def is_clear_speech(self) -> bool:
        """Whether it can vouch for its language, as music or a ringing tone cannot."""
        if self.reading is None or self.may_be_silent:
            return False
        return self.reading.is_good and self.language_prob >= _SURE_OF_LANGUAGE


class WindowReader:
    """Reads the windows of one request, in the order of the recording."""

    def __init__(
        self, model: SpeechModel, request: GenerationRequest, raise_if_cancelled: Callable[[], None]
    ) -> None:
        """Refuse what the model cannot do."""
        settings = request.transcription
        [prompt] = request.prompts
        assert settings is not None
        assert isinstance(prompt, str)
        if settings.translates and not model.vocabulary.is_multilingual:
            raise RequestError("this model knows only English, and cannot translate", param="model")
        if settings.needs_words and not model.alignment_heads:
            message = "this model names no alignment_heads, so it can time only segments"
            raise RequestError(message, param="timestamp_granularities")
        self._model = model
        self.vocabulary = model.vocabulary
        self._settings = settings
        self._sender = request.sender
        self._raise_if_cancelled = raise_if_cancelled
        self._hint = model.vocabulary.hint(prompt, model.context_length // 2 - 1)
        # The first window of clear speech leaves only one.
        self._languages = model.vocabulary.candidates(settings.languages)
        self._sampling = request.sampling.with_defaults(NEUTRAL)
        temperature = request.sampling.temperature
        self._temperatures = (temperature,) if temperature else TEMPERATURES
        # Without a temperature or a seed, even a window that is tried again repeats.
        self._seed = request.seed_of(0) if temperature else request.sampling.seed or 0
        self.tokens_worked = 0

    def read(self, windows: Sequence[Window], slots: Sequence[int]) -> list[WindowResult]:
        results = list(map(WindowResult, windows, slots))
        batch = results
        while batch:
            for result in batch:
                self._encode(result)
            self._listen(batch)
            self._write_down(batch)
            if batch is results:
                self._write_down(self._settle_language(batch))
            if self._settings.needs_words:
                self._time_words([result for result in batch if result.phrases])
            batch = [result.rest for result in batch if result.rest]
        return results

    def _encode(self, result: WindowResult) -> None:
        window = result.window
        heads = self._model.alignment_heads if self._settings.needs_words else []

        def keys_of_heads(outputs: NamedRows) -> list[NDArray[np.float32]]:
            keys = []
            for head in heads:
                name, _ = CrossAttention.source_names(head.layer)
                keys.append(outputs[name][: window.ticks, head.columns].copy())
            return keys

        result.keys = self._model.encoder.encode(
            window.samples, result.slot, keys_of_heads, self._raise_if_cancelled
        )
        result.usage.prompt_tokens += window.ticks
        self.tokens_worked += window.ticks

    def _listen(self, batch: Sequence[WindowResult]) -> None:
        """Find out whether each window has speech, and in which language: both follow `start`."""
        vocabulary = self.vocabulary
        language_ids = tuple(vocabulary.languages[code] for code in self._languages)
        passes = {}
        for result in batch:
            context = SequenceContext(
                NEUTRAL,
                key=0,
                prompt_logprobs=0,
                probe_ids=language_ids,
                cross_source=CrossSource(result.slot),
            )
            passes[result] = Pass([vocabulary.start, vocabulary.no_speech], context)
        self._run(passes)

        for result, finished in passes.items():
            [token] = finished.tokens
            assert token.logprob is not None
            result.no_speech_prob = portable.exp(token.logprob)
            if result.language:
                continue
            logprobs = dict(token.probed)
            scores = {code: logprobs[vocabulary.languages[code]] for code in self._languages}
            result.language = max(scores, key=scores.__getitem__)
            odds = (portable.exp(score - scores[result.language]) for score in scores.values())
            result.language_prob = 1 / math.fsum(odds)

    def _settle_language(self, batch: Sequence[WindowResult]) -> list[WindowResult]:
        """Let the first window of clear speech decide. Return later ones that took another."""
        misheard = []
        for result in batch:
            if len(self._languages) > 1:
                if result.is_clear_speech:
                    self._languages = [result.language]
            elif [result.language] != self._languages:
                [result.language] = self._languages
                result.reading = None
                result.phrases = ()
                result.rest = None
                misheard.append(result)
        return misheard

    def _write_down(self, batch: Sequence[WindowResult]) -> None:
        """Read each window at rising temperatures, until it has a good reading or none is due."""
        pending = [result for result in batch if not result.is_noise]
        readings: dict[WindowResult, list[Reading]] = {result: [] for result in pending}
        for temperature in self._temperatures:
            passes = {result: self._reading_pass(result, temperature) for result in pending}
            self._run(passes)
            pending = []
            for result, finished in passes.items():
                reading = Reading(self.vocabulary, finished.tokens, temperature)
                readings[result].append(reading)
                if result.may_be_silent and reading.is_unsure:
                    del readings[result]
                elif not reading.is_good:
                    pending.append(result)

        for result, tried in readings.items():
            result.reading = best_of(tried)
            may_leave_rest = result.depth < _MOST_RESTS and not result.reading.is_unsure
            result.phrases, rest = result.reading.phrases(
                result.window, may_leave_rest=may_leave_rest
            )
            if rest:
                result.rest = WindowResult(
                    rest, result.slot, language=result.language, depth=result.depth + 1
                )

    def _reading_pass(self, result: WindowResult, temperature: float) -> Pass:
        vocabulary = self.vocabulary
        prompt = [*self._hint, *self._opening(result)]
        context = SequenceContext(
            replace(self._sampling, temperature=temperature),
            key=noise_key(self._seed, result.window.start),
            stop_ids=(vocabulary.end,),
            logprobs=0,
            first_timestamp=vocabulary.first_timestamp,
            cross_source=CrossSource(result.slot),
        )
        reading = Pass(prompt, context, self._model.context_length - len(prompt))
        rules = self._model.rules
        loudness = result.window.loudness
        context.allowed_tokens = lambda drafted: rules.allowed_after(reading.ids, loudness)
        return reading

    def _time_words(self, batch: Sequence[WindowResult]) -> None:
        """Pass over each window's text without timestamps, and follow the model's attention."""
        vocabulary = self.vocabulary
        heads = self._model.alignment_heads
        passes = {}
        for result in batch:
            ids = [token for phrase in result.phrases for token in phrase.ids]
            text = [token for token in ids if token < vocabulary.end]
            prompt = [*self._opening(result), vocabulary.no_timestamps, *text, vocabulary.end]
            shape = len(prompt), self._model.width
            queries = {head.layer: np.zeros(shape, np.float32) for head in heads}
            source = CrossSource(result.slot, queries)
            passes[result] = Pass(prompt, SequenceContext(NEUTRAL, key=0, cross_source=source))
        self._run(passes)

        for result, finished in passes.items():
            self._raise_if_cancelled()
            assert finished.context.cross_source is not None
            by_layer = finished.context.cross_source.queries
            of_heads = [by_layer[head.layer][:, head.columns] for head in heads]
            starts = token_starts(of_heads, result.keys, first=len(self._opening(result)))
            written = "en" if self._settings.translates else result.language
            result.words = timed_words(vocabulary, written, result.window, result.phrases, starts)

    def _opening(self, result: WindowResult) -> list[int]:
        return self.vocabulary.opening(result.language, translates=self._settings.translates)

    def _run(self, passes: dict[WindowResult, Pass]) -> None:
        if not passes:
            return
        run_passes(self._model.engine, [*passes.values()], self._sender, self._raise_if_cancelled)
        for result, finished in passes.items():
            generated = len(finished.tokens) if finished.max_tokens else 0
            result.usage.prompt_tokens += len(finished.prompt)
            result.usage.completion_tokens += generated
            self.tokens_worked += len(finished.prompt) + generated
