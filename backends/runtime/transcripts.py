"""Drives a runner on the calling thread, with no tokenizer and none of the server's packages."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from backends.runtime.loaded import LoadedRunner
from backends.runtime.sequence_context import SequenceContext
from scheduler.policy import Scheduler
from scheduler.sequence import Finish, Sequence
from scheduler.step import Token


class Transcript:
    def __init__(self) -> None:
        self.prompt_scores: list[Token] = []
        self.tokens: list[Token] = []

    def on_admitted(self, cached_tokens: int) -> None:
        pass

    def on_prompt_scores(self, tokens: list[Token]) -> None:
        self.prompt_scores += tokens

    def on_token(self, token: Token) -> bool:
        self.tokens.append(token)
        return token.id < 0

    def on_finish(self, reason: Finish, error: Exception | None) -> None:
        if error:
            raise error


def run_to_end(
    loaded: LoadedRunner, requests: Iterable[tuple[list[int], SequenceContext]], **scheduling: Any
) -> list[Transcript]:
    """Run prompts together, on an empty cache. `scheduling` tightens the scheduler's settings."""
    config, transcripts = replace(loaded.sizes.scheduler, **scheduling), []
    scheduler = Scheduler(config, release=loaded.runner.release)
    for prompt, context in requests:
        transcripts.append(transcript := Transcript())
        score_from = None if context.prompt_logprobs is None else 0
        count = context.params.max_tokens or 1
        options: dict[str, Any] = {
            "score_from": score_from,
            "may_speculate": context.allowed_tokens is None,
        }
        scheduler.add(Sequence(prompt, count, transcript, context=context, **options))
    while step := scheduler.schedule():
        scheduler.commit(loaded.runner.execute(step))
    return transcripts
