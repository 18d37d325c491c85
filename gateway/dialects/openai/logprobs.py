"""Logprobs in the shapes of chat, of legacy completions, and of vLLM's `prompt_logprobs`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from backends.contract.output import PromptInfo, TokenInfo, json_logprob


def token_name(token: TokenInfo, as_id: bool) -> str:
    """Return a token's text. It differs for different bytes, since completions use it as a key."""
    if as_id:
        return f"token_id:{token.id}"
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def token_logprob(token: TokenInfo, as_id: bool) -> dict[str, Any]:
    name = token_name(token, as_id)
    return {"token": name, "logprob": json_logprob(token), "bytes": list(token.bytes)}


def chat_logprobs(tokens: Sequence[TokenInfo], as_ids: bool) -> dict[str, Any]:
    """Return a chat choice's `logprobs`."""
    entry = partial(token_logprob, as_id=as_ids)
    content = [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]
    return {"content": content, "refusal": None}


def completion_logprobs(
    echoed: Sequence[TokenInfo], generated: Sequence[TokenInfo], echo_length: int, as_ids: bool
) -> dict[str, Any]:
    """Return a completion's `logprobs`. Generated tokens' offsets come after the echo."""

    def alternatives(token: TokenInfo) -> dict[str, float | None] | None:
        if token.logprob is None:
            return None
        best_first: dict[str, float | None] = {}
        for candidate in (*token.top, token):
            best_first.setdefault(token_name(candidate, as_ids), json_logprob(candidate))
        return best_first

    tokens = [*echoed, *generated]
    offsets = [token.offset for token in echoed]
    offsets += [echo_length + token.offset for token in generated]
    return {
        "tokens": [token_name(token, as_ids) for token in tokens],
        "token_logprobs": [json_logprob(token) for token in tokens],
        "top_logprobs": [alternatives(token) for token in tokens],
        "text_offset": offsets,
    }


def prompt_logprobs(prompt: PromptInfo, alternatives: int) -> list[dict[str, Any] | None]:
    """Return vLLM's `prompt_logprobs`: for each token, itself and its alternatives by id."""

    def entry(token: TokenInfo) -> dict[str, Any]:
        return {"logprob": token.logprob, "rank": token.rank, "decoded_token": token.text}

    def position(token: TokenInfo) -> dict[str, Any] | None:
        if token.logprob is None:
            return None
        candidates = (token, *token.top[:alternatives])
        return {str(candidate.id): entry(candidate) for candidate in candidates}

    return [position(token) for token in prompt.tokens]
