"""The tokens that a grammar allows next. Masks are made beside the engine, never on its thread."""

from __future__ import annotations

import itertools
import json
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.chat.grammars.worker import Advance, Compile
from backends.chat.parsing.parameters import Parameters
from backends.contract.errors import RequestError
from backends.isolation.forker import Child, ChildEndedError

Bits: TypeAlias = NDArray[np.int32]


class _MaskWanted(NamedTuple):
    """A sequence has taken a token, and needs its next mask."""

    sequence_id: int
    token: int
    result: Future[Bits]


class _SequenceEnded(NamedTuple):
    sequence_id: int


# None means that the grammar has been dropped.
_Messages: TypeAlias = "queue.SimpleQueue[_MaskWanted | _SequenceEnded | None]"


@dataclass(frozen=True)
class _Worker:
    """The server's side of a grammar's process."""

    child: Child
    param: str
    seconds: float

    def ask(
        self, question: Compile | Advance, raise_if_cancelled: Callable[[], None] | None = None
    ) -> bytes:
        try:
            return self.child.ask(question, self.seconds, raise_if_cancelled)
        except ChildEndedError as error:
            if error.out_of_time:
                verb = "compile" if isinstance(question, Compile) else "give the next tokens"
                limit = f"{self.seconds:g} seconds (grammar_seconds)"
                cause = f"did not {verb} within the limit of {limit}"
            else:
                cause = f"cannot be enforced: {error}"
            raise RequestError(f"{self.param} {cause}", param=self.param) from None

    def serve(self, messages: _Messages, limiter: AbstractContextManager[Any]) -> None:
        """Make the masks that `messages` ask for, until the grammar is dropped."""
        ended: list[int] = []
        while (message := messages.get()) is not None:
            if isinstance(message, _SequenceEnded):
                ended.append(message.sequence_id)
                continue
            sequence, token, result = message
            with limiter:
                if result.set_running_or_notify_cancel():
                    try:
                        mask = self.ask(Advance(sequence, token, ended))
                        result.set_result(np.frombuffer(mask, np.int32))
                    except Exception as error:
                        result.set_exception(error.with_traceback(None))
                    ended = []
        self.child.close()


class Grammar:
    """A compiled grammar in its own process, which ends when nothing refers to this any more."""

    def __init__(
        self,
        child: Child,
        question: Compile,
        seconds: float,
        limiter: AbstractContextManager[Any],
        raise_if_cancelled: Callable[[], None],
    ) -> None:
        """Each mask is made while holding `limiter`."""
        worker = _Worker(child, question.param, seconds)
        self._worker = worker
        try:
            findings, _, first = worker.ask(question, raise_if_cancelled).partition(b"\n")
        except RequestError:
            child.close()
            raise
        self._first = np.frombuffer(first, np.int32)
        relaxed, tools = json.loads(findings)
        # The keywords of schemas that it does not enforce.
        self.relaxed: list[str] = relaxed
        self.tools = {name: Parameters.from_json(parameters) for name, parameters in tools.items()}
        self.messages: _Messages = queue.SimpleQueue()
        self._sequence_ids = itertools.count()
        # A queue's `put` is safe even inside the garbage collector.
        weakref.finalize(self, self.messages.put, None)
        threading.Thread(
            target=worker.serve, args=(self.messages, limiter), name="tidemill-grammar", daemon=True
        ).start()

    @property
    def is_alive(self) -> bool:
        return self._worker.child.is_alive

    def start(self) -> Mask:
        """Return the mask of a new sequence, at the start of the grammar."""
        return Mask(self, next(self._sequence_ids), self._first)


class Mask:
    """One sequence's place in a grammar."""

    def __init__(self, grammar: Grammar, sequence_id: int, first: Bits) -> None:
        self._grammar: Grammar | None = grammar
        self._sequence_id = sequence_id
        self._first = first
        self._next: Future[Bits] | None = None

    def awaited(self) -> Future[Bits] | None:
        """Return the future of the next mask, or None before the first token."""
        return self._next

    def allowed(self) -> Bits:
        """Wait for the tokens that may come next, one bit for each."""
        return self._next.result() if self._next else self._first

    def advance(self, token: int) -> None:
        """Take a token, and have the next mask made in the background."""
        assert self._grammar is not None
        self._next = Future()
        self._grammar.messages.put(_MaskWanted(self._sequence_id, token, self._next))

    def close(self) -> None:
        grammar = self._grammar
        unwanted = self._next
        self._grammar = None
        self._next = None
        if unwanted:
            unwanted.cancel()
        if grammar:
            grammar.messages.put(_SequenceEnded(self._sequence_id))
