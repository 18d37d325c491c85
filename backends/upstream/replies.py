"""Reads an OpenAI stream back into deltas."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from backends.contract.errors import BadGatewayError, RequestError
from backends.contract.output import Delta, TokenInfo, ToolCall, Usage
from backends.contract.request import GenerationRequest


def upstream_error(status: int, body: bytes | str) -> RequestError:
    """What the client can mend keeps its status; all else is the upstream's or our fault."""
    try:
        found = json.loads(body)
        details = found.get("error", found)
        details = details if isinstance(details, dict) else {"message": details}
    except (ValueError, AttributeError):
        details = {}
    message = str(details.get("message") or "no reason given")[:1000]
    if status in (401, 403):
        return BadGatewayError(f"the upstream server refused our credentials ({status})")
    if status not in (400, 413, 422, 429):
        return BadGatewayError(f"the upstream server failed ({status}): {message}")
    param, code = (
        v if isinstance(v := details.get(key), str) else None for key in ("param", "code")
    )
    error = RequestError(message, param=param, code=code)
    error.status = status
    return error


async def event_data(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """Split as bytes: text splitting would also break lines at characters inside JSON strings."""
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield data


async def read_deltas(
    events: AsyncIterator[bytes], request: GenerationRequest
) -> AsyncGenerator[Delta]:
    # Usage comes after the last choice has finished, so the finishes wait for it.
    finishes: dict[int, Delta] = {}
    usage: Mapping[str, Any] = {}
    choices, has_text, has_scores = request.choices, False, False
    async for data in events:
        try:
            if "error" in (chunk := json.loads(data)):
                raise upstream_error(500, data)
            usage = chunk.get("usage") or usage
            deltas = [_delta(choice) for choice in chunk.get("choices") or ()]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BadGatewayError("the upstream server sent a malformed event") from error
        for delta in deltas:
            has_text, has_scores = has_text or bool(delta.text), has_scores or bool(delta.tokens)
            for token in delta.tokens:
                token.top = token.top[: request.logprobs]
            if delta.finish_reason:
                finishes[delta.index] = Delta(delta.index, finish_reason=delta.finish_reason)
                delta.finish_reason = None
            if delta != Delta(delta.index):
                yield delta
    if finishes.keys() != set(range(choices)):
        raise BadGatewayError(f"the upstream server finished {len(finishes)} of {choices} choices")
    if request.logprobs is not None and has_text and not has_scores:
        raise BadGatewayError("the upstream server ignored logprobs")
    finishes[0].usage = _usage(usage)
    for index in range(choices):
        yield finishes[index]


def _usage(usage: Mapping[str, Any]) -> Usage:
    return Usage(
        usage.get("prompt_tokens") or 0,
        usage.get("completion_tokens") or 0,
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        reasoning_tokens=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        or 0,
    )


def _delta(choice: Mapping[str, Any]) -> Delta:
    change = choice.get("delta") or {}
    return Delta(
        index=choice.get("index", 0),
        text=choice.get("text") or change.get("content") or "",
        tokens=_tokens(choice.get("logprobs") or {}),
        finish_reason=choice.get("finish_reason"),
        reasoning=change.get("reasoning") or change.get("reasoning_content") or "",
        tool_calls=[_call(call) for call in change.get("tool_calls") or ()],
    )


def _call(call: Mapping[str, Any]) -> ToolCall:
    function = call.get("function") or {}
    arguments = function.get("arguments") or ""
    return ToolCall(call.get("index", 0), call.get("id") or None, function.get("name"), arguments)


def _tokens(logprobs: Mapping[str, Any]) -> list[TokenInfo]:
    if "tokens" not in logprobs:
        return [_chat_token(entry) for entry in logprobs.get("content") or ()]
    texts = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(texts)
    columns = zip(texts, logprobs["token_logprobs"], tops, logprobs["text_offset"], strict=True)
    return [
        TokenInfo(-1, text.encode(), logprob, top=_alternatives(top or {}), offset=offset)
        for text, logprob, top, offset in columns
    ]


def _alternatives(top: Mapping[str, float]) -> list[TokenInfo]:
    return [TokenInfo(-1, text.encode(), logprob) for text, logprob in top.items()]


def _chat_token(entry: Mapping[str, Any]) -> TokenInfo:
    spelling = bytes(entry.get("bytes") or entry["token"].encode())
    top = [_chat_token(each) for each in entry.get("top_logprobs") or ()]
    return TokenInfo(-1, spelling, entry["logprob"], top=top)
