"""From any form of prompt to token ids that fit the model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from backends.errors import RequestError
from backends.output import PromptInfo, TokenInfo
from backends.request import Chat, Prompt
from backends.text.detokenizer import Detokenizer
from backends.text.template import ChatTemplate
from backends.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class EncodedPrompt:
    ids: Sequence[int]
    text: str | None = None
    opens_reply: bool = False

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


def check_token_ids(ids: Iterable[object], vocabulary: int, param: str) -> None:
    for token in ids:
        if type(token) is not int or not 0 <= token < vocabulary:
            message = f"{param} has the token id {token!r:.40}; ids go from 0 to {vocabulary - 1}"
            raise RequestError(message, param=param)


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
            encoded = EncodedPrompt(guard.encode(rendered), text, not prompt.continue_final_message)
        if not encoded.ids:
            raise RequestError(f"{param} must have at least one token", param=param)
        check_token_ids(encoded.ids, self._vocabulary, param)
        return encoded

    def _refuse_hopeless(self, text: str, tokenizer: Tokenizer, param: str) -> None:
        """Tokenizing megabytes takes seconds; their length alone can show that they cannot fit."""
        if len(text) > self._context_length * tokenizer.longest_token:
            detail = f"the prompt is {len(text)} characters long"
            raise context_exceeded(self._context_length, detail, param)
