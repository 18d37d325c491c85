"""Compiles the grammars of one model's requests, and keeps the latest ones."""

from __future__ import annotations

import contextlib
import json
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection
from functools import partial

from backends.chat import grammar_worker
from backends.chat.formats import FORMATS
from backends.chat.grammar_worker import Compile, Vocabulary
from backends.chat.masks import Grammar
from backends.chat.parser import THINK_CLOSE, THINK_OPEN, ReplyShape
from backends.contract.errors import RequestError
from backends.contract.request import Constraint, Tools
from backends.isolation.forker import Forker
from backends.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 16
_MEMORY_BYTES = 512 << 20
# However many grammars a tenant has, they keep only this many cores busy.
_MASKS_AT_ONCE = 2
_CALL_TAGS = [tag for each in FORMATS for tag in (each.marker, *each.other_tags) if tag]


def _vocabulary(tokenizer: Tokenizer, size: int, eos_ids: list[int]) -> Vocabulary:
    special = tokenizer.special_ids - tokenizer.ids_of([THINK_OPEN, THINK_CLOSE, *_CALL_TAGS])
    tokens = [tokenizer.token_bytes(token) for token in range(size)]
    return Vocabulary(tokenizer.fast.to_str(), tokens, special, eos_ids)


class GrammarCompiler:
    """Tenants share no process, so that one's grammar cannot take another's down."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        eos_ids: Collection[int],
        *,
        max_bytes: int,
        max_seconds: float,
    ) -> None:
        self._has_eos, self._max_bytes, self._max_seconds = bool(eos_ids), max_bytes, max_seconds
        setup = partial(_vocabulary, tokenizer, vocabulary, sorted(eos_ids))
        self._forker = Forker(grammar_worker.__name__, setup, _MEMORY_BYTES)
        self._cached: OrderedDict[tuple[str, Compile], Grammar] = OrderedDict()
        self._turns = defaultdict[str, threading.Semaphore](
            lambda: threading.Semaphore(_MASKS_AT_ONCE)
        )
        self._lock = threading.Lock()

    def compile(
        self,
        constraint: Constraint | None,
        tools: Tools | None,
        shape: ReplyShape,
        tenant: str = "",
        check_wanted: Callable[[], None] = lambda: None,
    ) -> Grammar:
        key = tenant, (question := self._question(constraint, tools, shape))
        with self._lock:
            grammar = self._cached.get(key)
            turn = self._turns[tenant] if tenant else contextlib.nullcontext()
        if grammar is None or not grammar.is_alive:
            grammar = Grammar(self._forker.fork(), question, self._max_seconds, turn, check_wanted)
        with self._lock:
            self._cached[key] = grammar
            self._cached.move_to_end(key)
            if len(self._cached) > CACHED_GRAMMARS:
                self._cached.popitem(last=False)
        return grammar

    def close(self) -> None:
        self._cached.clear()
        self._forker.close()

    def _question(
        self, constraint: Constraint | None, tools: Tools | None, shape: ReplyShape
    ) -> Compile:
        param = constraint.param if constraint else "tools"
        source = json.dumps([each and vars(each) for each in (constraint, tools)])
        if len(source) > self._max_bytes:
            message = f"{param} has {len(source)} bytes, over the limit of {self._max_bytes}"
            raise RequestError(message, param=param)
        if not self._has_eos:
            raise RequestError("this model has no EOS token to end a grammar with", param=param)
        return Compile(source, shape, param)
