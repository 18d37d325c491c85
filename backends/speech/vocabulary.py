"""Whisper's control tokens, its languages, and the prompts that are made of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from backends.contract.errors import RequestError, StartupError
from backends.text.tokenizer import Tokenizer

_ENGLISH = "en"
# Whisper's codes for those that locales use.
_OTHER_CODES = {"nb": "no", "jv": "jw", "fil": "tl"}
# The English models have one token fewer.
_LEAST_MULTILINGUAL_SIZE = 51865


class Vocabulary:
    """Text tokens come first, then `end` and the other control tokens, then the timestamps."""

    def __init__(self, tokenizer: Tokenizer, size: int, generation: Mapping[str, Any]) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        self.language_names: Mapping[str, str] = LANGUAGES
        self._codes_by_name: Mapping[str, str] = TO_LANGUAGE_CODE
        self.tokenizer = tokenizer
        self.size = size
        self.end = self._control("endoftext")
        self.start = self._control("startoftranscript")
        self.no_timestamps = self._control("notimestamps")
        # Its name differs between releases.
        self.no_speech = self.no_timestamps - 1
        self.first_timestamp = self.no_timestamps + 1
        self._start_of_prompt = self._control("startofprev")
        self._transcribe = self._control("transcribe")
        self._translate = self._control("translate")

        self.is_multilingual = generation.get("is_multilingual", size >= _LEAST_MULTILINGUAL_SIZE)
        codes = LANGUAGES if self.is_multilingual else [_ENGLISH]
        found = {code: tokenizer.fast.token_to_id(f"<|{code}|>") for code in codes}
        # By code.
        self.languages: dict[str, int] = {code: id_ for code, id_ in found.items() if id_}
        # A fine-tuned model may name the one that it was tuned for.
        self._own_language: str | None = generation.get("language")

    def candidates(self, given: Sequence[str]) -> list[str]:
        """Return the codes of the languages that a request allows."""
        if not given and self._own_language:
            given = [self._own_language.strip("<|>")]
        return list(dict.fromkeys(map(self._code_of, given))) or list(self.languages)

    def hint(self, text: str, most_tokens: int) -> list[int]:
        """Return the tokens that put a client's text before a window's prompt."""
        if not text.strip():
            return []
        refusal = RequestError(
            f"prompt is longer than this model's limit of {most_tokens} tokens", param="prompt"
        )
        if len(text) > most_tokens * self.tokenizer.longest_token:
            raise refusal
        # Below the tokenizer's added tokens, so that a typed control token stays text.
        fast = self.tokenizer.fast
        words = fast.pre_tokenizer.pre_tokenize_str(f" {text.strip()}")
        ids = [token.id for word, _ in words for token in fast.model.tokenize(word)]
        if len(ids) > most_tokens:
            raise refusal
        return [self._start_of_prompt, *ids]

    def opening(self, language: str, *, translates: bool) -> list[int]:
        """Return the tokens that tell the model what to do."""
        if not self.is_multilingual:
            return [self.start]
        task = self._translate if translates else self._transcribe
        return [self.start, self.languages[language], task]

    def text_of(self, tokens: Sequence[int]) -> str:
        spelling = self.tokenizer.spell([token for token in tokens if token < self.end])
        return spelling.decode(errors="replace")

    def _code_of(self, language: str) -> str:
        name = language.strip().lower()
        # Browsers and phones give a region too, as in en-US.
        without_region = name.replace("_", "-").partition("-")[0]
        code = self._codes_by_name.get(name) or _OTHER_CODES.get(without_region, without_region)
        if code not in self.languages:
            known = ", ".join(sorted(self.languages))
            message = f"this model does not know the language {language!r:.40}; it knows {known}"
            raise RequestError(message, param="language")
        return code

    def _control(self, name: str) -> int:
        token: int | None = self.tokenizer.fast.token_to_id(f"<|{name}|>")
        if token is None:
            raise StartupError(f"the tokenizer lacks Whisper's token <|{name}|>")
        return token
