"""The tokens that a grammar allows next. Masks are made beside the engine, never on its thread."""

from __future__ import annotations

import itertools
import json
import queue
import threading
import weakref
from array import array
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
from scheduler.guide import DraftWanted

Bits: TypeAlias = NDArray[np.int32]


class _MaskWanted(NamedTuple):
    """A sequence has taken tokens, and needs its next masks."""

    sequence_id: int
    tokens: list[int]
    wanted: DraftWanted
    # Gets 32-bit words: the next mask, a mask after each drafted token, and those tokens.
    result: Future[NDArray[np.int32]]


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
            sequence, tokens, wanted, result = message
            with limiter:
                if result.set_running_or_notify_cancel():
                    try:
                        answer = self.ask(Advance(sequence, tokens, ended, wanted))
                        result.set_result(np.frombuffer(answer, np.int32))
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
        self._next: Future[NDArray[np.int32]] | None = None
        # The tokens that the grammar's process has yet to hear of. All but the last were drafted.
        self._taken: list[int] = []

    def awaited(self) -> Future[Any] | None:
        """Return the future of the next masks, or None before the first token."""
        return self._next

    def allowed(self, drafted: int) -> Bits:
        """Wait for the tokens that may follow those taken and `drafted` more, one bit for each."""
        if self._next is None:
            return self._first
        words = len(self._first)
        start = (len(self._taken) + drafted) * words
        return self._next.result()[start : start + words]

    def draft(self) -> array[int]:
        """Wait for the drafted tokens. Each has a mask after it."""
        if self._next is None:
            return array("i")
        answer = self._next.result()
        count = len(answer) // (len(self._first) + 1)
        return array("i", answer[len(answer) - count :].tobytes())

    def advance(self, token: int) -> None:
        self._taken.append(token)

    def look_ahead(self, wanted: DraftWanted) -> None:
        """Have the next masks made in the background, in one exchange."""
        assert self._grammar is not None
        self._next = Future()
        self._grammar.messages.put(_MaskWanted(self._sequence_id, self._taken, wanted, self._next))
        self._taken = []

    def close(self) -> None:
        grammar = self._grammar
        unwanted = self._next
        self._grammar = None
        self._next = None
        if unwanted:
            unwanted.cancel()
        if grammar:
            grammar.messages.put(_SequenceEnded(self._sequence_id))
