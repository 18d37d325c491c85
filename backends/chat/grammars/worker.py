"""Compiles one grammar and makes its masks, in a process of its own.

llguidance recurses over what a client wrote, and can overflow the stack or work for minutes.
"""

from __future__ import annotations

import json
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from backends.chat.grammars.answers import text_grammar
from backends.chat.grammars.endings import Endings
from backends.chat.grammars.free_input import QuotedInput, RawInput, raw_ending
from backends.chat.grammars.reply import ReplyGrammar
from backends.chat.grammars.spellings import Spellings
from backends.chat.parsing.shape import ReplyShape
from backends.contract.errors import RequestError
from backends.contract.request import Constraint, Tools
from scheduler.arithmetic import ceil_div
from scheduler.guide import NO_DRAFT, DraftWanted

# A sequence's place in its grammar.
_State: TypeAlias = LLMatcher | RawInput | QuotedInput


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokens, in a form that can be sent to the zygote."""

    tokenizer_json: str
    tokens: list[bytes]
    # Markers are not among them: they count as text, so that all grammars are text.
    special_ids: frozenset[int]
    eos_ids: list[int]
    marker_ids: frozenset[int]


@dataclass(frozen=True)
class Compile:
    """The first question to a grammar's process."""

    # JSON of the fields of the constraint and of the tools.
    source: str
    shape: ReplyShape
    param: str


@dataclass(frozen=True)
class Advance:
    """The question for a sequence's next masks, after more tokens."""

    sequence: int
    tokens: list[int]
    # Sequences that have ended since the last question.
    ended: list[int]
    wanted: DraftWanted = NO_DRAFT


class _Tokens:
    """Our tokens as llguidance wants them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._fast = tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json)
        # One more stands for the hole that a free input leaves in a grammar.
        self.tokens = [*vocabulary.tokens, b"<hole>"]
        self._special = vocabulary.special_ids | {len(vocabulary.tokens)}
        self.eos_token_id = vocabulary.eos_ids[0]
        self.bos_token_id = None
        self.special_token_ids = sorted(
            token for token in self._special if token < len(self.tokens)
        )
        self._of_byte = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize forced text as the model would, with no space added and no control token."""
        for lead in ("", "\n"):
            lead_length = len(self._encode(lead))
            ids = self._encode(lead + text.decode())[lead_length:]
            spelled = b"".join(self.tokens[token] for token in ids if token < len(self.tokens))
            if spelled == text and self._special.isdisjoint(ids):
                return ids
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._fast.encode(text, add_special_tokens=False).ids
        return ids


# Its usual fuel runs out at about 60 tools. This process has limits on time and memory anyway.
_LIMITS = LLParserLimits(
    initial_lexer_fuel=50_000_000, step_lexer_fuel=50_000_000, verbose_errors=False
)

# A grammar with a mask that takes longer drafts no more, or drafts could use up its time limit.
_SLOW_MASK_SECONDS = 0.05


def _problem(grammar: str) -> str:
    return _brief(LLMatcher.validate_grammar(grammar, limits=_LIMITS))


class _Grammar:
    """Answers the questions about one grammar. Sets of tokens are integers, with a bit for each."""

    def __init__(self, tokenizer: LLTokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        ends = vocabulary.eos_ids
        self._spellings = Spellings(vocabulary.tokens, vocabulary.special_ids.union(ends), ends[0])
        self._hole = len(vocabulary.tokens)
        self._all_tokens = (1 << self._hole) - 1
        self._end_tokens = sum(1 << token for token in set(vocabulary.eos_ids))
        self._has_slow_masks = False
        # Both are by sequence.
        self._states: dict[int, _State] = {}
        self._endings: dict[int, Endings] = {}

    def answer(self, question: Compile | Advance) -> bytes:
        """Return the mask of the tokens that may come next.

        Before the first mask comes a line of JSON: the keywords of schemas that are not enforced,
        and each tool's parameters. With a draft, a mask for each of its tokens follows, and then
        those tokens.
        """
        if isinstance(question, Compile):
            return self._compile(question)
        return self._advance(question)

    def _compile(self, question: Compile) -> bytes:
        self._param = question.param
        constraint, tools = self._start_reply(question, is_careful=False)
        if tools and self._start.is_error():
            # Find the tool that is to blame. If it is not strict, its outline may do.
            constraint, tools = self._start_reply(question, is_careful=True)
        input_grammars = tools.input_grammars.values() if tools else ()
        self._inputs = [
            self._input_matcher(Constraint(kind, source, "tools"))
            for kind, source in input_grammars
        ]
        tool_format = question.shape.tool_format
        self._may_call_again = bool(
            tools and tools.parallel and tool_format and tool_format.repeats_marker
        )
        is_forced_call = tools and tools.choice != "auto"
        if constraint and not is_forced_call:
            self._continue(question.shape.answer_so_far)
        mask = self._as_mask(self._allowed(self._start))
        if warnings := self._start.get_grammar_warnings():
            raise self._refusal("; ".join(warnings))
        described = {name: parameters.to_json() for name, parameters in self._reply.tools.items()}
        return json.dumps([self._reply.relaxed, described]).encode() + b"\n" + mask

    def _start_reply(
        self, question: Compile, *, is_careful: bool
    ) -> tuple[Constraint | None, Tools | None]:
        # Decoded anew each time, since schemas are relaxed in place.
        constraint, tools = json.loads(question.source)
        constraint = constraint and Constraint(**constraint)
        tools = tools and Tools(**tools)
        self._reply = ReplyGrammar(
            constraint, tools, question.shape, _problem, self._hole, is_careful=is_careful
        )
        is_constrained = constraint is not None
        self._shape = replace(
            question.shape, tools=self._reply.tools, is_constrained=is_constrained
        )
        self._start = self._matcher(self._reply.whole())
        return constraint, tools

    def _matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)

    def _continue(self, answer: str) -> None:
        """Move the grammar's start past the part of the answer that the prompt has."""
        if answer and not self._start.is_error():
            tokens = self._tokenizer.tokenize_str(answer)
            if self._start.try_consume_tokens(tokens) < len(tokens):
                raise self._refusal(
                    "the message to continue is not the start of such an answer; JSON must be "
                    'on one line, laid out as {"a": 1, "b": 2}'
                )

    def _input_matcher(self, constraint: Constraint) -> LLMatcher:
        matcher = self._matcher(json.dumps({"grammars": [text_grammar(constraint)]}))
        # This refuses a broken grammar now, and not in the middle of a reply.
        self._allowed(matcher)
        return matcher

    def _advance(self, question: Advance) -> bytes:
        for sequence in question.ended:
            self._states.pop(sequence, None)
            self._endings.pop(sequence, None)
        sequence = question.sequence
        state = self._states.get(sequence) or self._start.deep_copy()
        endings = self._endings_of(sequence)
        for token in question.tokens:
            if endings and self._may_call_again and endings.may_stray and not endings.has_strayed:
                assert isinstance(state, LLMatcher)
                endings.has_strayed = not state.validate_tokens([token])
            if endings and endings.has_strayed:
                return self._as_mask(self._end_tokens)
            state = self._after(state, token)
            if endings:
                endings.consume(token)
        self._states[sequence] = state

        bits = self._allowed_in(state)
        if endings and endings.may_change_mask:
            return self._as_mask(self._with_endings(bits, endings))
        return self._with_draft(state, bits, question.wanted)

    def _endings_of(self, sequence: int) -> Endings | None:
        if self._shape.tool_format and sequence not in self._endings:
            self._endings[sequence] = Endings(
                self._shape, lambda: self._calls_alone.deep_copy(), self._spellings
            )
        return self._endings.get(sequence)

    def _with_endings(self, bits: int, endings: Endings) -> int:
        if self._may_call_again and endings.may_stray:
            return self._all_tokens
        if endings.may_end_in_reasoning:
            return bits | self._end_tokens
        return bits

    def _with_draft(self, state: _State, bits: int, wanted: DraftWanted) -> bytes:
        """Return the mask `bits`, then the mask after each drafted token, then those tokens."""
        masks = [self._as_mask(bits)]
        draft = array("i")
        guess = wanted.guess
        deadline = time.monotonic() + wanted.seconds
        while len(draft) < wanted.most_tokens and not self._has_slow_masks:
            token = self._worth_drafting(bits, guess)
            if token is None:
                break
            try:
                state = self._after(state if draft else state.deep_copy(), token)
                bits = self._allowed_in(state)
            except RequestError:
                # The model may never write this token. If it does, the error comes again.
                break
            draft.append(token)
            masks.append(self._as_mask(bits))
            # After a token that it did not foresee, the guess is of no use.
            guess = guess[1:] if guess and guess[0] == token else array("i")
            if time.monotonic() > deadline:
                break
        return b"".join([*masks, draft.tobytes()])

    def _worth_drafting(self, bits: int, guess: array[int]) -> int | None:
        """Return the one token that a mask allows, or else the guessed one if it is allowed."""
        bits &= self._all_tokens
        if bits.bit_count() == 1:
            token = bits.bit_length() - 1
        elif guess and (bits >> guess[0]) & 1:
            token = guess[0]
        else:
            return None
        return None if token in self._vocabulary.eos_ids else token

    def _after(self, state: _State, token: int) -> _State:
        """Consume a token, which changes `state`. Return the state to go on with."""
        if isinstance(state, LLMatcher):
            state.consume_token(token)
        else:
            state = state.consume(token) or state
        if isinstance(state, LLMatcher) and self._inputs:
            return self._into_hole(state)
        return state

    def _allowed_in(self, state: _State) -> int:
        started = time.process_time()
        bits = (
            self._allowed(state) if isinstance(state, LLMatcher) else state.allowed(self._allowed)
        )
        if time.process_time() - started > _SLOW_MASK_SECONDS:
            self._has_slow_masks = True
        return bits

    @cached_property
    def _calls_alone(self) -> LLMatcher:
        return self._matcher(self._reply.calls_alone())

    def _into_hole(self, outer: LLMatcher) -> _State:
        """Return the state for a tool's input if one starts here, and otherwise `outer`."""
        number = outer.try_consume_tokens([self._hole] * len(self._inputs))
        if not number:
            return outer
        inner = self._inputs[number - 1].deep_copy()
        assert self._shape.tool_format is not None
        if ending := raw_ending(self._shape.tool_format):
            return RawInput(outer, inner, ending, self._spellings)
        return QuotedInput(outer, inner, self._spellings)

    def _allowed(self, matcher: LLMatcher) -> int:
        bits = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_error():
            raise self._refusal(matcher.get_error())
        # Where two markers start alike, llguidance forces that start, spelled in ordinary tokens.
        if bits.bit_count() == 1:
            for token in self._vocabulary.marker_ids:
                if matcher.validate_tokens([token]):
                    bits |= 1 << token
        return bits

    def _as_mask(self, bits: int) -> bytes:
        """Pack the model's own tokens into words of 32 bits."""
        without_hole = bits & ~(1 << self._hole)
        words = ceil_div(len(self._vocabulary.tokens), 32)
        return without_hole.to_bytes(4 * words, "little")

    def _refusal(self, cause: str) -> RequestError:
        message = f"{self._param} cannot be enforced: {_brief(cause)}"
        return RequestError(message, param=self._param)


def _brief(error: str) -> str:
    return " ".join(error.split())[:400]


def prepare(vocabulary: Vocabulary) -> Callable[[Any], bytes]:
    """Build llguidance's tokenizer in the zygote, and return the function that answers."""
    wrapper = TokenizerWrapper(_Tokens(vocabulary))
    return _Grammar(LLTokenizer(wrapper, eos_token=vocabulary.eos_ids), vocabulary).answer
