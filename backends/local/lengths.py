"""Decides how many tokens a chat may keep, and how many its reply may have."""

from __future__ import annotations

from dataclasses import dataclass

from backends.contract.errors import ContextLengthError, RequestError
from backends.contract.request import Chat, GenerationRequest, Prompt
from backends.runtime.options import LocalOptions

_CLAMP_ADVICE = "Lower max_tokens, or turn clamp_max_tokens on to make it a ceiling"


@dataclass(frozen=True)
class LengthRules:
    """One model's limits on the lengths of prompts and replies."""

    options: LocalOptions
    context_length: int
    # From the model's generation config.
    default_max_tokens: int | None

    def truncation_budget(self, request: GenerationRequest, prompt: Prompt) -> int | None:
        """Return the tokens that a chat may keep, or None if it is not to be truncated."""
        options = self.options
        if not isinstance(prompt, Chat):
            return None
        truncates = prompt.truncate
        if truncates is None:
            truncates = options.truncation.lower() == "auto"
        if not truncates:
            return None
        reserve = max(options.truncation_reserve, request.sampling.min_tokens)
        reply_tokens = request.sampling.max_tokens
        if reply_tokens is None:
            reply_tokens = reserve
        elif self._clamps(request):
            # Agents ask for more than a whole context, which must not cost them their history.
            reply_tokens = min(reply_tokens, max(reserve, self.context_length // 2))
        return max(0, self.context_length - reply_tokens - options.truncation_margin)

    def max_tokens(self, request: GenerationRequest, prompt_length: int, param: str) -> int:
        """Return the most tokens that a reply may have. `param` is the prompt's field."""
        min_tokens = request.sampling.min_tokens
        cap = self.options.max_tokens_cap
        room = self.context_length - prompt_length
        ceiling = max(1, min(room, cap or room))

        wanted = request.sampling.max_tokens
        if wanted is None:
            # A default yields to min_tokens and to the limits.
            default = request.default_max_tokens or self.default_max_tokens or room
            wanted = min(max(1, default, min_tokens), ceiling)
        elif self._clamps(request):
            wanted = min(wanted, ceiling)

        if cap and wanted > cap:
            message = f"max_tokens is {wanted}, but max_tokens_cap allows at most {cap}"
            raise RequestError(f"{message}. {_CLAMP_ADVICE}", param="max_tokens")
        if wanted > room:
            raise self._overflow(prompt_length, wanted, param)
        if min_tokens > wanted:
            message = f"min_tokens is {min_tokens}, but at most {wanted} can be generated"
            raise RequestError(message, param="min_tokens")
        return wanted

    def _clamps(self, request: GenerationRequest) -> bool:
        return request.clamps_max_tokens or self.options.clamp_max_tokens

    def _overflow(self, prompt_length: int, max_tokens: int, param: str) -> ContextLengthError:
        total = prompt_length + max_tokens
        detail = (
            f"you requested {total} tokens "
            f"({prompt_length} in the {param}, {max_tokens} in the completion)"
        )
        if prompt_length < self.context_length:
            return ContextLengthError(
                self.context_length, f"{detail}. {_CLAMP_ADVICE}", "max_tokens"
            )
        return ContextLengthError(self.context_length, detail, param, total)
