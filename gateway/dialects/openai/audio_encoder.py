"""Writes a transcription as OpenAI's API does."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from backends.contract.output import Delta, TokenInfo
from backends.contract.speech_formats import TEXT_FORMATS, as_text, verbose_fields
from gateway.dialects.encoder import Encoder, PlainText
from gateway.dialects.openai.logprobs import token_logprob
from gateway.http.documents import Json
from gateway.serving.progress import Progress


class TranscriptionEncoder(Encoder):
    id_prefix = "transcription-"

    def __init__(
        self,
        progress: Progress,
        response_format: str,
        *,
        translates: bool,
        with_words: bool,
        with_logprobs: bool,
    ) -> None:
        super().__init__(progress)
        self._format = response_format
        self._task = "translate" if translates else "transcribe"
        self._with_words = with_words
        self._with_logprobs = with_logprobs
        # What a stream has sent so far.
        self._texts: list[str] = []
        self._tokens: list[TokenInfo] = []
        self._segment_count = 0

    def whole(self, choices: list[Delta]) -> Json | PlainText:
        [result] = choices
        assert result.speech is not None
        if self._format in TEXT_FORMATS:
            return PlainText(as_text(result, self._format), TEXT_FORMATS[self._format])
        usage = {"type": "duration", "seconds": math.ceil(result.speech.duration)}
        reply = {"text": result.text, **self._details(result), "usage": usage}
        return reply | self.progress.provenance()

    def events(self, delta: Delta) -> Iterator[Json]:
        assert delta.speech is not None
        self._texts.append(delta.text)
        self._tokens += delta.tokens
        if delta.finish_reason and not delta.text:
            return
        yield {
            "type": "transcript.text.delta",
            "delta": delta.text,
            "position": delta.speech.position,
            "duration": delta.speech.duration,
            **self._details(delta),
        }

    def last_events(self) -> Iterator[Json]:
        totals = self.progress.totals()
        usage = {
            "type": "tokens",
            "input_tokens": totals.prompt_tokens,
            "output_tokens": totals.completion_tokens,
            "total_tokens": totals.prompt_tokens + totals.completion_tokens,
        }
        yield {
            "type": "transcript.text.done",
            "text": "".join(self._texts),
            **self._logprobs(self._tokens),
            "usage": usage,
            **self.progress.provenance(),
        }

    def _details(self, delta: Delta) -> Json:
        """Return the fields that the request has asked for beside the text."""
        speech = delta.speech
        assert speech is not None
        fields = self._logprobs(delta.tokens)
        if self._format == "verbose_json":
            fields["task"] = self._task
            fields |= verbose_fields(
                speech, with_words=self._with_words, first_id=self._segment_count
            )
            self._segment_count += len(speech.segments)
        return fields

    def _logprobs(self, tokens: Sequence[TokenInfo]) -> Json:
        if not self._with_logprobs:
            return {}
        return {"logprobs": [token_logprob(token, as_id=False) for token in tokens]}
