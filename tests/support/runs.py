"""Drives a runner on the calling thread, with no tokenizer and none of the server's packages."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from backends.runtime.loaded import LoadedRunner
from backends.runtime.sequence_context import SequenceContext
from scheduler.policy import Scheduler
from scheduler.sequence import Finish, Sequence
from scheduler.step import Pooled, Token


class Recorder:
    """A sequence's listener that keeps its tokens."""

    def __init__(self) -> None:
        self.prompt_scores: list[Token] = []
        self.tokens: list[Token] = []
        self.pooled: Any = None

    def on_admitted(self, cached_tokens: int) -> None:
        pass

    def on_prompt_scores(self, tokens: list[Token]) -> None:
        self.prompt_scores += tokens

    def on_pooled(self, pooled: Pooled) -> None:
        self.pooled = pooled.values

    def on_token(self, token: Token) -> bool:
        self.tokens.append(token)
        return token.id < 0

    def on_finish(self, reason: Finish, error: Exception | None) -> None:
        if error:
            raise error


def run_to_end(
    loaded: LoadedRunner, requests: Iterable[tuple[list[int], SequenceContext]], **scheduling: Any
) -> list[Recorder]:
    """Run prompts together, on an empty cache. `scheduling` tightens the scheduler's settings."""
    config = replace(loaded.sizes.scheduler, **scheduling)
    scheduler = Scheduler(config, release=loaded.runner.release)
    recorders = []
    for prompt, context in requests:
        recorder = Recorder()
        recorders.append(recorder)
        sequence = Sequence(
            prompt,
            context.params.max_tokens or 1,
            recorder,
            context=context,
            whole_runs=context.media.whole_runs if context.media else (),
            score_from=None if context.prompt_logprobs is None else 0,
        )
        scheduler.add(sequence)
    while step := scheduler.schedule():
        scheduler.commit(loaded.runner.execute(step))
    return recorders
