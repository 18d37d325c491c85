"""The decoder's passes over encoded windows. Each is a sequence, and several share their steps."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from backends.contract.errors import GenerationError, UnavailableError
from backends.contract.sender import Sender
from backends.runtime.sequence_context import SequenceContext
from backends.speech.encoder import POLL_SECONDS
from scheduler import sequence as scheduled
from scheduler.step import Pooled, Token
from scheduler.thread import EngineStoppedError, EngineThread


@dataclass(eq=False)
class Pass:
    """A prompt to compute and perhaps to continue. It is its own sequence's listener."""

    prompt: Sequence[int]
    context: SequenceContext
    max_tokens: int = 0
    # Those that were generated, or else the prompt's last one if the context asks for its score.
    tokens: list[Token] = field(default_factory=list)
    error: Exception | None = None
    finished: threading.Event = field(default_factory=threading.Event)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def on_admitted(self, cached_tokens: int) -> None:
        """Do nothing: no prefix is cached."""

    def on_pooled(self, pooled: Pooled) -> None:
        """Do nothing: no vector is asked for."""

    def on_prompt_scores(self, tokens: list[Token]) -> None:
        for token in tokens:
            self.on_token(token)

    def on_token(self, token: Token) -> bool:
        if token.id < 0:
            raise GenerationError("the model's logits are not finite")
        self.tokens.append(token)
        return token.id in self.context.stop_ids

    def on_finish(self, reason: scheduled.Finish, error: Exception | None) -> None:
        self.error = error
        self.finished.set()


def run_passes(
    engine: EngineThread,
    passes: Sequence[Pass],
    sender: Sender,
    raise_if_cancelled: Callable[[], None],
) -> None:
    """Submit the passes together, and wait for all of them. A failed one's error is raised."""
    sequences = []
    for each in passes:
        is_scored = each.context.prompt_logprobs is not None
        sequence = scheduled.Sequence(
            each.prompt,
            each.max_tokens,
            listener=each,
            context=each.context,
            tenant=sender.tenant,
            request_id=sender.request_id,
            score_from=len(each.prompt) - 1 if is_scored else None,
            may_run_ahead=False,
        )
        sequences.append(sequence)
    try:
        engine.submit(sequences)
        for each in passes:
            while not each.finished.wait(POLL_SECONDS):
                raise_if_cancelled()
            if each.error:
                raise each.error
    except EngineStoppedError as error:
        raise UnavailableError(str(error)) from error
    finally:
        engine.abort(sequences)
