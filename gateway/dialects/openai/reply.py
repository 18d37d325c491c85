"""The envelope around choices, the same for chat and completions, streamed or whole."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any, ClassVar

from backends.contract.output import Delta
from gateway.config.schema import Limits
from gateway.dialects.openai.generation import GenerationBody
from gateway.dialects.reply import Json, Reply
from gateway.serving.call import Call
from gateway.serving.transcript import generated_ids


class ChoicesReply(Reply):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # The fields of a streamed choice that add no text.
    empty_piece: ClassVar[Json]

    def __init__(self, call: Call, body: GenerationBody, limits: Limits) -> None:
        self.body, self.request = body, body.to_request(limits)
        self._unfinished = set(range(self.request.choices))
        super().__init__(
            call, [self.request], model=body.model, streams=body.stream, session_id=body.session_id
        )

    @abc.abstractmethod
    def whole_choice(self, choice: Delta) -> Json: ...

    @abc.abstractmethod
    def streamed_choice(self, delta: Delta) -> Json | None:
        """None if the delta has nothing to show."""

    def about_prompt(self, delta: Delta) -> Json:
        """Fields beside the choices that a choice's first delta brings."""
        return {}

    def vllm_fields(self, delta: Delta) -> Json:
        fields: Json = {}
        if isinstance(delta.stop_reason, str):
            fields["stop_reason"] = delta.stop_reason
        if self.body.shows_token_ids:
            fields["token_ids"] = generated_ids(delta)
        return fields

    def prompt_token_ids(self, delta: Delta) -> Json:
        is_wanted = self.body.shows_token_ids and delta.prompt_ids
        fields: Json = {"prompt_token_ids": list(delta.prompt_ids)} if is_wanted else {}
        if self.body.resume and delta.media_digest:
            fields["media_digest"] = delta.media_digest
        return fields

    def weight(self, delta: Delta, scores: int) -> int:
        return super().weight(delta, scores) + len(delta.prompt_ids) * self.body.shows_token_ids

    def whole(self, choices: list[Delta]) -> Json:
        reply = self._envelope(self.whole_object, [self.whole_choice(each) for each in choices])
        return (
            reply
            | self.about_prompt(choices[0])
            | {"usage": self._usage(), "timings": self.call.timings()}
        )

    def events(self, delta: Delta) -> Iterator[Json]:
        options = self.body.stream_options
        if (choice := self.streamed_choice(delta)) is None:
            return
        chunk = self._envelope(self.chunk_object, [choice]) | self.about_prompt(delta)
        if delta.finish_reason is not None:
            self._unfinished.discard(delta.index)
        if options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        if not (self._unfinished or options.include_usage):
            chunk["timings"] = self.call.timings()
        yield chunk

    def ping_event(self) -> Json | None:
        """It has a choice, since many programs read `choices[0]` of every chunk."""
        if not self._unfinished:
            return None
        choice = {"index": min(self._unfinished), "logprobs": None, "finish_reason": None}
        chunk = self._envelope(self.chunk_object, [choice | self.empty_piece])
        if self.body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def last_events(self) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            totals = {"usage": self._usage(), "timings": self.call.timings()}
            yield self._envelope(self.chunk_object, []) | totals

    def repeats(self, stored: Any, event: Any) -> bool:
        """Timings and cached tokens differ from run to run."""
        return bool(stored.get("choices") == event["choices"])

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.call.model,
            "choices": choices,
            **self.call.provenance(),
        }

    def _usage(self) -> Json:
        totals = self.call.totals()
        return {
            "prompt_tokens": totals.prompt_tokens,
            "completion_tokens": totals.completion_tokens,
            "total_tokens": totals.prompt_tokens + totals.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": totals.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
        }
