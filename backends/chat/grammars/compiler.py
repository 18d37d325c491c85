"""Compiles the grammars of one model's requests, and keeps the latest ones."""

from __future__ import annotations

import contextlib
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from cachetools import LRUCache

from backends.chat.grammars import worker
from backends.chat.grammars.masks import Grammar
from backends.chat.grammars.worker import Compile, Vocabulary
from backends.chat.parsing.shape import ReplyShape
from backends.chat.schemas import ANNOTATIONS, subschemas
from backends.contract.errors import RequestError
from backends.contract.request import Constraint, Tools
from backends.isolation.forker import Forker
from backends.text.tokenizer import Tokenizer

# Each cached grammar keeps a process alive.
CACHED_GRAMMARS = 16
# What one grammar's process may allocate.
_MEMORY_BYTES = 512 << 20
# However many grammars a tenant has, they keep only this many cores busy.
_MASKS_AT_ONCE = 2


def vocabulary_of(
    tokenizer: Tokenizer, size: int, eos_ids: list[int], marker_ids: frozenset[int]
) -> Vocabulary:
    """Describe a tokenizer for the grammars' processes."""
    markers = frozenset(token for token in marker_ids if token < size and token not in eos_ids)
    special = tokenizer.special_ids - markers
    tokens = [tokenizer.token_bytes(token) for token in range(size)]
    return Vocabulary(tokenizer.fast.to_str(), tokens, special, eos_ids, markers)


def _source(constraint: Constraint | None, tools: Tools | None) -> str:
    """Return all that a grammar depends on, as JSON. Descriptions, most of a tool, are left out."""
    if constraint and constraint.kind == "json":
        constraint = replace(constraint, value=_without_annotations(constraint.value))
    if tools:
        functions = [
            {
                "name": function["name"],
                "strict": function.get("strict"),
                "parameters": _without_annotations(function.get("parameters")),
            }
            for function in tools.callable
        ]
        definitions = [{"function": function} for function in functions]
        tools = replace(tools, definitions=definitions, deferred=())
    fields = [vars(part) if part else None for part in (constraint, tools)]
    return json.dumps(fields, separators=(",", ":"))


def _without_annotations(schema: Any) -> Any:
    copy = json.loads(json.dumps(schema))
    for part in subschemas(copy):
        for keyword in ANNOTATIONS:
            part.pop(keyword, None)
    return copy


class GrammarCompiler:
    """Compiles each grammar in a process of its own.

    Tenants share no process, so that one's grammar cannot take another's down.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        eos_ids: Collection[int],
        *,
        max_bytes: int,
        max_seconds: float,
        marker_ids: frozenset[int] = frozenset(),
    ) -> None:
        """`marker_ids` are the special tokens that the model's formats are written with."""
        self._has_eos = bool(eos_ids)
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        setup = partial(vocabulary_of, tokenizer, vocabulary, sorted(eos_ids), marker_ids)
        self._forker = Forker(worker.__name__, setup, _MEMORY_BYTES)
        self._cached: LRUCache[tuple[str, Compile], Grammar] = LRUCache(CACHED_GRAMMARS)
        self._mask_limiters = defaultdict[str, threading.Semaphore](
            lambda: threading.Semaphore(_MASKS_AT_ONCE)
        )
        self._lock = threading.Lock()

    def compile(
        self,
        constraint: Constraint | None,
        tools: Tools | None,
        shape: ReplyShape,
        tenant: str = "",
        raise_if_cancelled: Callable[[], None] = lambda: None,
    ) -> Grammar:
        """Return a reply's grammar, from the cache if it is there."""
        if not constraint:
            # All continued answers then share one grammar.
            shape = replace(shape, answer_so_far=shape.answer_so_far[:1])
        request = self._compile_request(constraint, tools, shape)
        key = (tenant, request)
        with self._lock:
            grammar = self._cached.get(key)
            limiter = self._mask_limiters[tenant] if tenant else contextlib.nullcontext()
        if grammar is None or not grammar.is_alive:
            grammar = Grammar(
                self._forker.fork(), request, self._max_seconds, limiter, raise_if_cancelled
            )
        with self._lock:
            self._cached[key] = grammar
        return grammar

    def close(self) -> None:
        self._cached.clear()
        self._forker.close()

    def _compile_request(
        self, constraint: Constraint | None, tools: Tools | None, shape: ReplyShape
    ) -> Compile:
        param = constraint.param if constraint else "tools"
        source = _source(constraint, tools)
        size = len(source) + len(shape.answer_so_far)
        if size > self._max_bytes:
            message = (
                f"{param} has {size} bytes without descriptions, "
                f"over the limit of {self._max_bytes} (grammar_bytes)"
            )
            raise RequestError(message, param=param)
        if not self._has_eos:
            raise RequestError("this model has no EOS token to end a grammar with", param=param)
        return Compile(source, shape, param)
