"""Logprobs in the shapes of chat, of legacy completions, and of vLLM's `prompt_logprobs`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from backends.contract.output import PromptInfo, TokenInfo


def token_name(token: TokenInfo, as_id: bool) -> str:
    """Distinct for distinct bytes, because legacy completions use it as a key."""
    if as_id:
        return f"token_id:{token.id}"
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def chat_logprobs(tokens: Sequence[TokenInfo], as_ids: bool) -> dict[str, Any]:
    def entry(token: TokenInfo) -> dict[str, Any]:
        name = token_name(token, as_ids)
        return {"token": name, "logprob": token.logprob, "bytes": list(token.bytes)}

    content = [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]
    return {"content": content, "refusal": None}


def completion_logprobs(
    echoed: Sequence[TokenInfo], generated: Sequence[TokenInfo], shift: int, as_ids: bool
) -> dict[str, Any]:
    """`shift` is the length of the echoed text, which generated tokens' offsets come after."""

    def alternatives(token: TokenInfo) -> dict[str, float | None] | None:
        if token.logprob is None:
            return None
        best_first: dict[str, float | None] = {}
        for each in (*token.top, token):
            best_first.setdefault(token_name(each, as_ids), each.logprob)
        return best_first

    tokens = [*echoed, *generated]
    return {
        "tokens": [token_name(token, as_ids) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [alternatives(token) for token in tokens],
        "text_offset": [t.offset for t in echoed] + [shift + t.offset for t in generated],
    }


def prompt_logprobs(prompt: PromptInfo, count: int) -> list[dict[str, Any] | None]:
    def entry(token: TokenInfo) -> dict[str, Any]:
        return {"logprob": token.logprob, "rank": token.rank, "decoded_token": token.text}

    return [
        None
        if token.logprob is None
        else {str(each.id): entry(each) for each in (token, *token.top[:count])}
        for token in prompt.tokens
    ]
