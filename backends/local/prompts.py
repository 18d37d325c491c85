"""From any form of prompt to token ids that fit the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from backends.errors import RequestError
from backends.media import Media
from backends.output import ContextReport, PromptInfo, TokenInfo
from backends.request import Chat, Prompt
from backends.sampling import check_token_ids
from backends.structured.parser import ReplyShape
from backends.text.detokenizer import Detokenizer
from backends.text.template import ChatTemplate
from backends.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class EncodedPrompt:
    ids: Sequence[int]
    text: str | None = None
    opens_reply: bool = False
    shape: ReplyShape = field(default_factory=ReplyShape)
    media: Media | None = None
    context: ContextReport | None = None

    def describe(self, tokenizer: Tokenizer | None) -> PromptInfo:
        if tokenizer is None:
            return PromptInfo("", [TokenInfo(token, b"") for token in self.ids])
        first = tokenizer.token_bytes(self.ids[0]).decode(errors="replace")
        added_bos = (
            self.text is not None
            and self.ids[0] in tokenizer.special_ids
            and not self.text.startswith(first)
        )
        decoder = Detokenizer(tokenizer, hidden=frozenset(), starts_text=True)
        tokens, pieces = [], []
        for index, token in enumerate(self.ids):
            tokens.append(TokenInfo(token, tokenizer.token_bytes(token), offset=decoder.length))
            pieces.append("" if added_bos and not index else decoder.push(token))
        return PromptInfo(self.text or "".join(pieces) + decoder.flush(), tokens)


def context_exceeded(context_length: int, detail: str, param: str) -> RequestError:
    message = f"This model's maximum context length is {context_length} tokens. However, {detail}."
    return RequestError(message, param=param, code="context_length_exceeded")


def prompt_field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        template: ChatTemplate | None,
        vocabulary: int,
        context_length: int,
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._vocabulary, self._context_length = vocabulary, context_length

    def encode(self, prompt: Prompt, *, add_special_tokens: bool) -> EncodedPrompt:
        param = prompt_field(prompt)
        if not isinstance(prompt, str | Chat):
            encoded = EncodedPrompt(prompt)
        elif self._tokenizer is None or self._template is None:
            raise RequestError("with skip_tokenizer_init, prompts must be token ids", param=param)
        elif isinstance(prompt, str):
            self._refuse_hopeless(prompt, self._tokenizer, param)
            ids = self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
            encoded = EncodedPrompt(ids, prompt)
        else:
            guard, rendered = self._template.guard, self._template.render(prompt)
            text = guard.restore(rendered)
            self._refuse_hopeless(text, self._tokenizer, param)
            shape = self._template.reply_shape(prompt, rendered)
            chat_ids = prompt.pinned_ids or guard.encode(rendered)
            encoded = EncodedPrompt(chat_ids, text, not prompt.continue_final_message, shape)
        if not encoded.ids:
            raise RequestError(f"{param} must have at least one token", param=param)
        check_token_ids(encoded.ids, self._vocabulary, param)
        return encoded

    def _refuse_hopeless(self, text: str, tokenizer: Tokenizer, param: str) -> None:
        """Tokenizing megabytes takes seconds; their length alone can show that they cannot fit."""
        if len(text) > self._context_length * tokenizer.longest_token:
            detail = f"the prompt is {len(text)} characters long"
            raise context_exceeded(self._context_length, detail, param)
