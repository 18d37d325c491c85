"""Reads an OpenAI stream back into deltas."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import anyio

from backends.contract.errors import CONTEXT_LENGTH_EXCEEDED, BadGatewayError, RequestError
from backends.contract.json_text import parse_json_text
from backends.contract.output import Delta, TokenInfo, ToolCall, Usage
from backends.contract.receipt import Receipt
from backends.contract.request import GenerationRequest
from backends.upstream.json_values import checked, field, optional
from backends.upstream.lines import DONE
from backends.upstream.receipts import receipt_in

Json = dict[str, Any]
_READ_ON_THE_LOOP_BELOW = 16 << 10
_REASON = re.compile(r"[\w-]{1,32}", re.ASCII)
# How vLLM, SGLang and llama.cpp say that a request does not fit. None gives OpenAI's code.
_OVERFLOW = re.compile(
    "maximum context length|longer than the model's context length|available context size"
)


def upstream_error(status: int, body: bytes | str) -> RequestError:
    """Return an upstream's error as ours. Only what the client can mend keeps its status."""
    details = _error_details(body)
    message = str(details.get("message") or "no reason given")[:1000]
    if status in (401, 403):
        return BadGatewayError(f"the upstream server refused our credentials ({status})")
    if status not in (400, 413, 422, 429):
        return BadGatewayError(f"the upstream server failed ({status}): {message}")
    param = _text_or_none(details.get("param"))
    code = _text_or_none(details.get("code"))
    if status == 400 and _OVERFLOW.search(message):
        code = CONTEXT_LENGTH_EXCEEDED
    error = RequestError(message, param=param, code=code)
    error.status = status
    return error


def _error_details(body: bytes | str) -> Json:
    """Return the object with an error's message, wherever the server puts it."""
    try:
        document = parse_json_text(body)
    except ValueError:
        return {}
    if not isinstance(document, dict):
        return {}
    details = document.get("error", document)
    return details if isinstance(details, dict) else {"message": details}


def _text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) else None


async def read_deltas(
    events: AsyncIterator[bytes], request: GenerationRequest
) -> AsyncGenerator[Delta]:
    """Yield the deltas of a stream, and check that it gave all that the request asked for."""
    # Usage comes after the last choice has finished, so the finishes wait for it.
    finishes: dict[int, Delta] = {}
    usage: Usage | None = None
    receipt: Receipt | None = None
    choices = request.choices
    has_text = False
    has_scores = False
    async for data in events:
        if data == DONE:
            continue
        if len(data) < _READ_ON_THE_LOOP_BELOW:
            deltas, new_usage, new_receipt = _read_event(data, request)
        else:
            deltas, new_usage, new_receipt = await anyio.to_thread.run_sync(
                _read_event, data, request
            )
        usage = new_usage or usage
        receipt = new_receipt or receipt
        for delta in deltas:
            if delta.index >= choices:
                raise BadGatewayError("the upstream server sent a choice that was not asked for")
            has_text = has_text or bool(delta.text)
            has_scores = has_scores or _is_scored(delta)
            if delta.finish_reason:
                finishes[delta.index] = Delta(
                    delta.index, finish_reason=delta.finish_reason, stop_reason=delta.stop_reason
                )
                delta.finish_reason = None
                delta.stop_reason = None
            is_empty = delta == Delta(delta.index)
            if not is_empty:
                yield delta
    if len(finishes) < choices:
        raise BadGatewayError(f"the upstream server finished {len(finishes)} of {choices} choices")
    if request.logprobs is not None and has_text and not has_scores:
        raise BadGatewayError("the upstream server ignored logprobs")
    # Both are for all choices together.
    finishes[0].usage = usage
    finishes[choices - 1].receipt = receipt
    for index in range(choices):
        yield finishes[index]


def _is_scored(delta: Delta) -> bool:
    # A token that has no id came with logprobs, though an echo's first has none.
    return any(token.id < 0 or token.logprob is not None for token in delta.tokens)


def _read_event(
    data: bytes, request: GenerationRequest
) -> tuple[list[Delta], Usage | None, Receipt | None]:
    try:
        chunk = checked(parse_json_text(data), dict)
        if "error" in chunk:
            raise upstream_error(500, data)
        deltas = [_delta(choice, chunk) for choice in field(chunk, "choices", list)]
        told_usage = field(chunk, "usage", dict)
        usage = _usage(told_usage) if told_usage else None
    except ValueError as error:
        raise BadGatewayError("the upstream server sent a malformed event") from error
    for delta in deltas:
        for token in delta.tokens:
            token.top = token.top[: request.logprobs]
        request.sender.allowance.hold_scores(delta.scores)
    return deltas, usage, receipt_in(chunk)


def _usage(usage: Json) -> Usage:
    prompt = field(usage, "prompt_tokens_details", dict)
    reply = field(usage, "completion_tokens_details", dict)
    return Usage(
        field(usage, "prompt_tokens", int),
        field(usage, "completion_tokens", int),
        field(prompt, "cached_tokens", int),
        reasoning_tokens=field(reply, "reasoning_tokens", int),
    )


def _delta(choice: Any, chunk: Json) -> Delta:
    change = field(choice, "delta", dict)
    # It becomes a metric's label.
    reason = field(choice, "finish_reason", str)
    if reason and not _REASON.fullmatch(reason):
        raise ValueError("no finish reason")
    text = field(choice, "text", str) or field(change, "content", str)
    reasoning = field(change, "reasoning", str) or field(change, "reasoning_content", str)
    # A chat has them in the chunk, and a completion in the choice.
    prompt_ids = _ids(chunk, "prompt_token_ids") or _ids(choice, "prompt_token_ids")
    tool_calls = [_tool_call(fragment) for fragment in field(change, "tool_calls", list)]
    return Delta(
        index=field(choice, "index", int),
        text=text,
        tokens=_with_ids(_tokens(field(choice, "logprobs", dict)), _ids(choice, "token_ids")),
        finish_reason=reason or None,
        stop_reason=_text_or_none(choice.get("stop_reason")),
        reasoning=reasoning,
        tool_calls=tool_calls,
        prompt_ids=prompt_ids or (),
        media_digest=field(chunk, "media_digest", str) or None,
    )


def _ids(node: Any, key: str) -> list[int]:
    return [checked(token, int) for token in field(node, key, list)]


def _with_ids(scored: list[TokenInfo], ids: list[int]) -> list[TokenInfo]:
    """Give the tokens their ids. Those belong to the last ones, since an echo's come first."""
    tokens = scored or [TokenInfo(-1, b"") for _ in ids]
    for token, token_id in zip(reversed(tokens), reversed(ids), strict=False):
        token.id = token_id
    return tokens


def _tool_call(fragment: Any) -> ToolCall:
    function = field(fragment, "function", dict)
    name = optional(function.get("name"), str)
    arguments = field(function, "arguments", str)
    return ToolCall(
        field(fragment, "index", int), field(fragment, "id", str) or None, name, arguments
    )


def _tokens(logprobs: Json) -> list[TokenInfo]:
    """Read the `logprobs` of a chat's choice, or of a completion's."""
    if "tokens" not in logprobs:
        return [_chat_token(entry) for entry in field(logprobs, "content", list)]
    texts = field(logprobs, "tokens", list)
    scores = field(logprobs, "token_logprobs", list)
    offsets = field(logprobs, "text_offset", list)
    tops = field(logprobs, "top_logprobs", list) or [None] * len(texts)
    return [
        _token(text, logprob, top=_alternatives(top), offset=checked(offset, int))
        for text, logprob, top, offset in zip(texts, scores, tops, offsets, strict=True)
    ]


def _token(text: Any, logprob: Any, **more: Any) -> TokenInfo:
    return TokenInfo(-1, checked(text, str).encode(), optional(logprob, float), **more)


def _alternatives(top: Any) -> list[TokenInfo]:
    return [_token(text, logprob) for text, logprob in (optional(top, dict) or {}).items()]


def _chat_token(entry: Any) -> TokenInfo:
    top = [_chat_token(alternative) for alternative in field(entry, "top_logprobs", list)]
    spelling = bytes(checked(byte, int) for byte in field(entry, "bytes", list))
    text = checked(entry.get("token"), str).encode()
    return TokenInfo(-1, spelling or text, optional(entry.get("logprob"), float), top=top)
