"""The envelope around choices, the same for chat and completions, streamed or whole."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any, ClassVar

from backends.contract.output import Delta
from gateway.dialects.encoder import Encoder
from gateway.dialects.openai.generation import GenerationBody
from gateway.http.documents import Json
from gateway.serving.progress import Progress
from gateway.serving.transcript import generated_ids


class ChoicesEncoder(Encoder):
    """Writes the envelope. A subclass writes each choice."""

    # The values of the field `object`.
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # The fields of a streamed choice that add no text.
    no_text: ClassVar[Json]

    def __init__(self, body: GenerationBody, choices: int, progress: Progress) -> None:
        super().__init__(progress)
        self.body = body
        self._unfinished = set(range(choices))

    @abc.abstractmethod
    def whole_choice(self, choice: Delta) -> Json: ...

    @abc.abstractmethod
    def streamed_choice(self, delta: Delta) -> Json | None:
        """Return a chunk's choice, or None if the delta has nothing to show."""

    def prompt_fields(self, delta: Delta) -> Json:
        """Return the fields beside the choices that a choice's first delta brings."""
        return {}

    def vllm_fields(self, delta: Delta) -> Json:
        """Return vLLM's additions to a choice."""
        fields: Json = {}
        if isinstance(delta.stop_reason, str):
            fields["stop_reason"] = delta.stop_reason
        if self.body.shows_token_ids:
            fields["token_ids"] = generated_ids(delta)
        return fields

    def prompt_id_fields(self, delta: Delta) -> Json:
        fields: Json = {}
        if self.body.shows_token_ids and delta.prompt_ids:
            fields["prompt_token_ids"] = list(delta.prompt_ids)
        if self.body.resume and delta.media_digest:
            fields["media_digest"] = delta.media_digest
        return fields

    def whole(self, choices: list[Delta]) -> Json:
        reply = self._envelope(self.whole_object, [self.whole_choice(choice) for choice in choices])
        return reply | self.prompt_fields(choices[0]) | self._totals()

    def events(self, delta: Delta) -> Iterator[Json]:
        choice = self.streamed_choice(delta)
        if choice is None:
            return
        chunk = self._chunk(choice) | self.prompt_fields(delta)
        if delta.finish_reason is not None:
            self._unfinished.discard(delta.index)
        is_last_chunk = not self._unfinished and not self.body.stream_options.include_usage
        if is_last_chunk:
            chunk["timings"] = self.progress.timings()
        yield chunk

    def last_events(self) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            yield self._envelope(self.chunk_object, []) | self._totals()

    def ping_event(self) -> Json | None:
        if not self._unfinished:
            return None
        # It has a choice, since many programs read `choices[0]` of every chunk.
        choice = {"index": min(self._unfinished), "logprobs": None, "finish_reason": None}
        return self._chunk(choice | self.no_text)

    def is_same_event(self, stored: Any, event: Any) -> bool:
        # Timings and cached tokens differ from run to run.
        return bool(stored.get("choices") == event["choices"])

    def _chunk(self, choice: Json) -> Json:
        chunk = self._envelope(self.chunk_object, [choice])
        if self.body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def _envelope(self, object_name: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": object_name,
            "created": self.created,
            "model": self.progress.model,
            "choices": choices,
            **self.progress.provenance(),
        }

    def _totals(self) -> Json:
        return {"usage": self._usage(), "timings": self.progress.timings()}

    def _usage(self) -> Json:
        totals = self.progress.totals()
        return {
            "prompt_tokens": totals.prompt_tokens,
            "completion_tokens": totals.completion_tokens,
            "total_tokens": totals.prompt_tokens + totals.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": totals.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
        }
