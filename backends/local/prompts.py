"""From any form of prompt to token ids that fit the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from backends.chat.messages.parts import Attachment, attachment_of, media_parts
from backends.chat.parsing.shape import ReplyShape
from backends.chat.templates.template import ChatTemplate
from backends.contract.checks import check_token_ids
from backends.contract.errors import ContextLengthError, RequestError
from backends.contract.output import ContextReport, PromptInfo, TokenInfo
from backends.contract.request import Chat, Prompt, SourceFile
from backends.local.truncation import STRATEGY, newest_turns
from backends.text.detokenizer import Detokenizer
from backends.text.infill import Infill
from backends.text.tokenizer import Tokenizer
from backends.vision.features import Media

if TYPE_CHECKING:
    from backends.vision.model import Vision
    from backends.vision.tiles import Tile, Visual


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt's token ids, with what its reply needs to know of it."""

    ids: Sequence[int]
    text: str | None = None
    # Whether the reply starts a text of its own, and so loses a leading space.
    opens_reply: bool = False
    shape: ReplyShape = field(default_factory=ReplyShape)
    media: Media | None = None
    context: ContextReport | None = None
    # Pixels that have yet to become `media`.
    tiles: Sequence[Tile] = ()
    # Tokens that end a reply to it, besides the model's own.
    end_ids: Collection[int] = ()

    def describe(self, tokenizer: Tokenizer | None) -> PromptInfo:
        """Return the prompt's text and tokens, for an echo or for its logprobs."""
        if tokenizer is None:
            return PromptInfo("", [TokenInfo(token, b"") for token in self.ids])
        first = tokenizer.token_bytes(self.ids[0]).decode(errors="replace")
        added_bos = (
            self.text is not None
            and self.ids[0] in tokenizer.special_ids
            and not self.text.startswith(first)
        )
        decoder = Detokenizer(tokenizer, hidden=frozenset(), starts_text=True)
        tokens = []
        texts = []
        for index, token in enumerate(self.ids):
            tokens.append(TokenInfo(token, tokenizer.token_bytes(token), offset=decoder.length))
            if index > 0 or not added_bos:
                texts.append(decoder.push(token))
        return PromptInfo(self.text or "".join(texts) + decoder.flush(), tokens)


def prompt_field(prompt: Prompt) -> str:
    """Return the request field to name in an error about this prompt."""
    return "messages" if isinstance(prompt, Chat) else "prompt"


def never_cancelled() -> None:
    """Do nothing. This is the `raise_if_cancelled` of a client that never leaves."""


class PromptPreparer:
    """Tokenizes one model's prompts."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        template: ChatTemplate | None,
        vocabulary: int,
        context_length: int,
        vision: Vision | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._vision = vision
        self._vocabulary = vocabulary
        self._context_length = context_length
        self._infill = Infill.of(tokenizer) if tokenizer else None

    def encode(
        self,
        prompt: Prompt,
        *,
        add_special_tokens: bool,
        suffix: str | None = None,
        other_files: Sequence[SourceFile] = (),
        budget: int | None = None,
        raise_if_cancelled: Callable[[], None] = never_cancelled,
    ) -> EncodedPrompt:
        """Tokenize a prompt. With a `budget`, a chat loses its oldest turns until it fits."""
        param = prompt_field(prompt)
        if suffix is not None:
            encoded = self._encode_infill(prompt, suffix, other_files, add_special_tokens)
        elif not isinstance(prompt, str | Chat):
            encoded = EncodedPrompt(prompt)
        elif self._tokenizer is None or self._template is None:
            raise RequestError("with skip_tokenizer_init, prompts must be token ids", param=param)
        elif isinstance(prompt, str):
            _refuse_hopeless(prompt, self._tokenizer, self._context_length, param)
            ids = self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
            encoded = EncodedPrompt(ids, prompt)
        else:
            chat = _ChatEncoder(
                self._template, self._vision, self._context_length, raise_if_cancelled
            )
            encoded = chat.encode(prompt) if budget is None else chat.truncate(prompt, budget)
        if not encoded.ids:
            raise RequestError(f"{param} must have at least one token", param=param)
        check_token_ids(encoded.ids, self._vocabulary, param)
        return encoded

    def _encode_infill(
        self, prefix: Prompt, suffix: str, others: Sequence[SourceFile], add_special_tokens: bool
    ) -> EncodedPrompt:
        if self._infill is None or self._tokenizer is None:
            message = "suffix needs a model with fill-in-the-middle tokens, and this one has none"
            raise RequestError(message, param="suffix", code="unsupported_parameter")
        if not isinstance(prefix, str):
            raise RequestError("suffix needs a prompt of text, not of token ids", param="suffix")
        whole = "".join([*(file.name + file.text for file in others), prefix, suffix])
        _refuse_hopeless(whole, self._tokenizer, self._context_length, "prompt")
        ids = self._infill.encode(prefix, suffix, others, add_special_tokens=add_special_tokens)
        return EncodedPrompt(ids, end_ids=self._infill.end_ids)


class _ChatEncoder:
    """Encodes one chat, and reads each of its attachments at most once."""

    def __init__(
        self,
        template: ChatTemplate,
        vision: Vision | None,
        context_length: int,
        raise_if_cancelled: Callable[[], None],
    ) -> None:
        self._template = template
        self._guard = template.guard
        self._vision = vision
        self._context_length = context_length
        self._raise_if_cancelled = raise_if_cancelled
        self._visuals: dict[Attachment, Visual] = {}
        # The last text that was tokenized, and its ids.
        self._latest: tuple[str, list[int]] = "", []

    def encode(self, chat: Chat) -> EncodedPrompt:
        whole = self._template.render(chat, with_media=True)
        rendered = whole.text
        tokenizer = self._template.tokenizer
        length = self._context_length
        _refuse_hopeless(self._guard.restore(rendered), tokenizer, length, "messages")
        tiles: list[Tile] = []
        attachments = _attachments(chat) if self._vision else []
        if self._vision and attachments:
            if error := self._vision.excess(attachments):
                raise error
            visuals = self._read(self._vision, attachments, length)
            if visuals is None:
                raise ContextLengthError(
                    length, "the images and videos alone need more", "messages"
                )
            rendered = self._vision.expand(rendered, visuals)
            tiles = [tile for visual in visuals for tile in visual.tiles]
        return EncodedPrompt(
            chat.pinned_ids or self._ids(rendered),
            self._guard.restore(rendered),
            not chat.continue_final_message,
            whole.shape,
            tiles=tiles,
        )

    def truncate(self, chat: Chat, budget: int) -> EncodedPrompt:
        kept = newest_turns(
            chat.messages, lambda messages: self._fits(replace(chat, messages=messages), budget)
        )
        encoded = self.encode(replace(chat, messages=kept))
        dropped = len(chat.messages) - len(kept)
        report = ContextReport(
            dropped > 0, len(encoded.ids), self._context_length, budget, STRATEGY, dropped
        )
        return replace(encoded, context=report)

    def _fits(self, chat: Chat, budget: int) -> bool:
        # Cheap tests come first, so that media are not fetched for turns that must go anyway.
        self._raise_if_cancelled()
        rendered = self._template.render(chat, with_media=True).text
        if self._template.tokenizer.surely_exceeds(self._guard.restore(rendered), budget):
            return False
        if len(self._ids(rendered)) > budget:
            return False
        attachments = _attachments(chat) if self._vision else []
        if not (self._vision and attachments):
            return True
        if self._vision.excess(attachments):
            return False
        visuals = self._read(self._vision, attachments, budget)
        if not visuals:
            return False
        return len(self._ids(self._vision.expand(rendered, visuals))) <= budget

    def _read(self, vision: Vision, wanted: list[Attachment], room: int) -> list[Visual] | None:
        """Decode attachments, the newest first. Return None once they pass `room` tokens."""
        for attachment in reversed(wanted):
            if attachment not in self._visuals:
                self._visuals[attachment] = vision.read(attachment, self._raise_if_cancelled)
            room -= sum(tile.tokens for tile in self._visuals[attachment].tiles)
            if room < 0:
                return None
        return [self._visuals[attachment] for attachment in wanted]

    def _ids(self, rendered: str) -> list[int]:
        if rendered != self._latest[0]:
            self._latest = rendered, self._guard.encode(rendered)
        return self._latest[1]


def _attachments(chat: Chat) -> list[Attachment]:
    return [attachment_of(part) for part in media_parts(chat.messages)]


def _refuse_hopeless(text: str, tokenizer: Tokenizer, context_length: int, param: str) -> None:
    """Refuse a text that is too long by far, before any time is spent on tokenizing it."""
    if tokenizer.surely_exceeds(text, context_length):
        raise ContextLengthError(
            context_length, f"the prompt is {len(text)} characters long", param
        )
