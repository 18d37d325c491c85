"""Compiles grammars, and says at each step which tokens keep a reply within one."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from backends.chat.formats import FORMATS
from backends.chat.grammar import reply_grammar
from backends.chat.parser import THINK_CLOSE, THINK_OPEN, ReplyShape
from backends.contract.errors import GenerationError, RequestError
from backends.contract.request import Constraint, Tools
from backends.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 64
_CALL_TAGS = [tag for each in FORMATS for tag in (each.marker, *each.other_tags) if tag]
_MARKERS = (THINK_OPEN, THINK_CLOSE, *_CALL_TAGS)


class _Vocabulary:
    """Our tokens as llguidance wants them. Markers count as text, so all grammars are text."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_id: int) -> None:
        self._tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, eos_id, None
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self._special = tokenizer.special_ids - tokenizer.ids_of(_MARKERS)
        self.special_token_ids = sorted(token for token in self._special if token < size)
        self._of_byte = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize forced text as the model would, with no space added and no control token."""
        for lead in ("", "\n"):
            skip = len(self._tokenizer.encode(lead, add_special_tokens=False))
            ids = self._tokenizer.encode(lead + text.decode(), add_special_tokens=False)[skip:]
            if self._tokenizer.spell(ids) == text and self._special.isdisjoint(ids):
                return ids
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]


class Mask:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher, bits: NDArray[np.int32]) -> None:
        self._matcher, self._bits = matcher, bits

    def allowed(self) -> NDArray[np.int32]:
        return self._bits

    def copy(self) -> Mask:
        return Mask(self._matcher.deep_copy(), self._bits.copy())

    def advance(self, token: int) -> None:
        # The next mask is made here, where a failure ends this sequence and not the whole step.
        self._matcher.consume_token(token)
        self._bits = _next_bits(self._matcher)
        if self._matcher.is_error():
            raise GenerationError(f"the grammar failed: {_brief(self._matcher.get_error())}")


def _next_bits(matcher: LLMatcher) -> NDArray[np.int32]:
    return np.frombuffer(matcher.compute_bitmask(), np.int32)


def _brief(error: str) -> str:
    return " ".join(error.split())[:400]


class GrammarCompiler:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        eos_ids: Collection[int],
        *,
        max_bytes: int,
        max_seconds: float,
    ) -> None:
        self._tokenizer, self._size, self._eos_ids = tokenizer, vocabulary, sorted(eos_ids)
        self._max_bytes, self._max_seconds = max_bytes, max_seconds
        # One thread, so that grammars that overrun their time cannot take the cores.
        self._pool = ThreadPoolExecutor(1, "tidemill-grammar")
        self._cached = functools.lru_cache(_CACHED_GRAMMARS)(self._compile_in_time)
        self._building = threading.Lock()

    def compile(
        self, constraint: Constraint | None, tools: Tools | None, shape: ReplyShape
    ) -> Mask:
        """The result is shared: each sequence takes a copy."""
        param = constraint.param if constraint else "tools"
        key = json.dumps([each and asdict(each) for each in (constraint, tools)])
        if len(key) > self._max_bytes:
            message = f"{param} has {len(key)} bytes, over the limit of {self._max_bytes}"
            raise RequestError(message, param=param)
        if not self._eos_ids:
            raise RequestError("this model has no EOS token to end a grammar with", param=param)
        return self._cached(key, shape, param)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._cached.cache_clear()

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer:
        wrapper = TokenizerWrapper(_Vocabulary(self._tokenizer, self._size, self._eos_ids[0]))
        return LLTokenizer(wrapper, eos_token=self._eos_ids)

    def _compile_in_time(self, key: str, shape: ReplyShape, param: str) -> Mask:
        with self._building:
            vocabulary = self._vocabulary
        job = self._pool.submit(_compile, vocabulary, json.loads(key), shape, param)
        try:
            return job.result(self._max_seconds)
        except TimeoutError:
            job.cancel()
            message = f"{param} did not compile within the limit of {self._max_seconds:g} seconds"
            raise RequestError(message, param=param) from None


def _compile(vocabulary: LLTokenizer, fields: list[Any], shape: ReplyShape, param: str) -> Mask:
    limits = LLParserLimits(verbose_errors=False)

    def problem(grammar: str) -> str:
        return _brief(LLMatcher.validate_grammar(grammar, limits=limits))

    constraint, tools = fields[0] and Constraint(**fields[0]), fields[1] and Tools(**fields[1])
    grammar = reply_grammar(constraint, tools, shape, problem)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    bits = _next_bits(matcher)
    if matcher.is_error() or matcher.get_grammar_warnings():
        cause = _brief(matcher.get_error() or "; ".join(matcher.get_grammar_warnings()))
        raise RequestError(f"{param} cannot be enforced: {cause}", param=param)
    return Mask(matcher, bits)
