"""Turns one choice's tokens into its content, reasoning and tool calls."""

from __future__ import annotations

from dataclasses import dataclass

from backends.chat.parsing.parser import ReplyParser
from backends.contract.output import Delta
from backends.contract.sampling import SamplingParams
from backends.local.prompts import EncodedPrompt
from backends.text.detokenizer import Detokenizer
from backends.text.stops import StopFilter
from backends.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenRoles:
    """What some tokens mean to all choices of one prompt."""

    # These have no text.
    hidden: frozenset[int]
    # Control tokens that are a whole stop string. They end a reply wherever they come.
    stopping: dict[int, str]
    # Control tokens that have text only for the sake of a longer stop string.
    unseen: tuple[str, ...]
    # Control tokens that have text only for the parser's sake.
    for_parser: dict[int, str]

    @staticmethod
    def of(tokenizer: Tokenizer, params: SamplingParams, markers: frozenset[int]) -> TokenRoles:
        """Sort the control tokens. The parser or a grammar reads the `markers`."""
        special = tokenizer.special_ids
        skipped = special if params.skip_special_tokens else frozenset()
        in_stop_strings = {
            token: text
            for token, text in tokenizer.added_within(params.stop).items()
            if token in special or token in markers
        }
        unread = skipped - markers
        only_for_parser = (skipped & markers).difference(in_stop_strings)
        return TokenRoles(
            hidden=unread.difference(in_stop_strings),
            stopping={
                token: text for token, text in in_stop_strings.items() if text in params.stop
            },
            unseen=tuple(text for token, text in in_stop_strings.items() if token in unread),
            for_parser={token: tokenizer.added[token].content for token in only_for_parser},
        )


class ReplyText:
    """Passes one choice's tokens through the detokenizer, the parser and the stop strings."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: EncodedPrompt,
        params: SamplingParams,
        roles: TokenRoles,
        id_seed: bytes,
        *,
        is_masked: bool,
    ) -> None:
        # A grammar has ruled on every byte, a leading space included.
        starts_text = prompt.opens_reply and not is_masked
        self.detokenizer = Detokenizer(tokenizer, hidden=roles.hidden, starts_text=starts_text)
        self.parser = ReplyParser(prompt.shape, id_seed)
        self._roles = roles
        self._keeps_stop = params.include_stop_str_in_output
        self._stops = StopFilter(params.stop, keep_match=self._keeps_stop)
        self._is_constrained = prompt.shape.is_constrained
        # The texts of the control tokens that the parser holds.
        self._held_controls: list[str] = []
        self.stop_string: str | None = None

    @property
    def made_whole_calls(self) -> bool:
        """Whether the reply has finished tool calls. A stop string drops those of its token."""
        return self.parser.made_whole_calls and self._stops.match is None

    def push(self, token: int, delta: Delta, *, may_stop: bool) -> None:
        """Add what a token says to its delta."""
        if may_stop and token in self._roles.stopping:
            self._parse(self.detokenizer.flush(), delta, last=True, is_cut=True)
            self._find_stops(delta, may_stop=True, last=True)
            if self.stop_string is None:
                self.stop_string = self._roles.stopping[token]
                delta.text += self._kept_stop_string()
            return
        if token in self._roles.for_parser:
            self._held_controls.append(self._roles.for_parser[token])
        self._parse(self.detokenizer.push(token), delta, last=False, is_cut=False)
        self._find_stops(delta, may_stop=may_stop, last=False)

    def finish(self, delta: Delta, *, is_cut: bool) -> None:
        """Add all that is still held back. A reply `is_cut` if the model would have gone on."""
        if self.stop_string is None:
            self._parse(self.detokenizer.flush(), delta, last=True, is_cut=is_cut)
            self._find_stops(delta, may_stop=False, last=True)

    def _kept_stop_string(self) -> str:
        """Return the stop string that has matched, if the request wants it in the output."""
        return self.stop_string if self.stop_string and self._keeps_stop else ""

    def _parse(self, text: str, delta: Delta, *, last: bool, is_cut: bool) -> None:
        """Parse text into the delta, leaving out the control tokens that the parser passes on."""
        self.parser.push(text, delta, last=last, is_cut=is_cut)
        still_held = []
        for control in self._held_controls:
            if control in delta.reasoning:
                delta.reasoning = delta.reasoning.replace(control, "", 1)
            elif control in delta.text and not self._is_constrained:
                delta.text = delta.text.replace(control, "", 1)
            elif self.parser.holds(control):
                still_held.append(control)
        self._held_controls = still_held

    def _find_stops(self, delta: Delta, *, may_stop: bool, last: bool) -> None:
        delta.text = self._stops.push(delta.text, may_stop=may_stop)
        self.stop_string = self._stops.match
        if self.stop_string is not None:
            delta.tool_calls = []
        elif last or delta.tool_calls:
            delta.text += self._stops.flush()
        kept = self._kept_stop_string()
        for unseen in self._roles.unseen:
            delta.text = delta.text.removesuffix(kept).replace(unseen, "") + kept
            delta.reasoning = delta.reasoning.replace(unseen, "")
