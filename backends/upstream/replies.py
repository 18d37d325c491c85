"""Reads an OpenAI stream back into deltas."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import anyio

from backends.contract.errors import CONTEXT_LENGTH_EXCEEDED, BadGatewayError, RequestError
from backends.contract.json_text import parse_json_text
from backends.contract.output import Delta, TokenInfo, ToolCall, Usage
from backends.contract.request import GenerationRequest
from backends.upstream.fields import checked, field, optional
from backends.upstream.lines import DONE

Json = dict[str, Any]
_READ_ON_THE_LOOP_BELOW = 16 << 10
_REASON = re.compile(r"[\w-]{1,32}", re.ASCII)
# How vLLM, SGLang and llama.cpp say that a request does not fit. None gives OpenAI's code.
_OVERFLOW = re.compile(
    "maximum context length|longer than the model's context length|available context size"
)


def upstream_error(status: int, body: bytes | str) -> RequestError:
    """What the client can mend keeps its status; all else is the upstream's or our fault."""
    try:
        found = parse_json_text(body)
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
    if status == 400 and _OVERFLOW.search(message):
        code = CONTEXT_LENGTH_EXCEEDED
    error = RequestError(message, param=param, code=code)
    error.status = status
    return error


async def read_deltas(
    events: AsyncIterator[bytes], request: GenerationRequest
) -> AsyncGenerator[Delta]:
    # Usage comes after the last choice has finished, so the finishes wait for it.
    finishes: dict[int, Delta] = {}
    usage: Usage | None = None
    choices, has_text, has_scores = request.choices, False, False
    async for data in events:
        if data == DONE:
            continue
        if len(data) < _READ_ON_THE_LOOP_BELOW:
            deltas, told = _read_event(data, request)
        else:
            deltas, told = await anyio.to_thread.run_sync(_read_event, data, request)
        usage = told or usage
        for delta in deltas:
            if delta.index >= choices:
                raise BadGatewayError("the upstream server sent a choice that was not asked for")
            has_text, has_scores = has_text or bool(delta.text), has_scores or _is_scored(delta)
            if delta.finish_reason:
                finishes[delta.index] = Delta(
                    delta.index, finish_reason=delta.finish_reason, stop_reason=delta.stop_reason
                )
                delta.finish_reason = delta.stop_reason = None
            if delta != Delta(delta.index):
                yield delta
    if len(finishes) < choices:
        raise BadGatewayError(f"the upstream server finished {len(finishes)} of {choices} choices")
    if request.logprobs is not None and has_text and not has_scores:
        raise BadGatewayError("the upstream server ignored logprobs")
    finishes[0].usage = usage
    for index in range(choices):
        yield finishes[index]


def _is_scored(delta: Delta) -> bool:
    """A token that has no id came with logprobs, though an echo's first has none."""
    return any(token.id < 0 or token.logprob is not None for token in delta.tokens)


def _read_event(data: bytes, request: GenerationRequest) -> tuple[list[Delta], Usage | None]:
    try:
        if "error" in (chunk := checked(parse_json_text(data), dict)):
            raise upstream_error(500, data)
        deltas = [_delta(choice, chunk) for choice in field(chunk, "choices", list)]
        usage = _usage(given) if (given := field(chunk, "usage", dict)) else None
    except ValueError as error:
        raise BadGatewayError("the upstream server sent a malformed event") from error
    for delta in deltas:
        for token in delta.tokens:
            token.top = token.top[: request.logprobs]
        request.sender.allowance.hold_scores(delta.scores)
    return deltas, usage


def _usage(usage: Json) -> Usage:
    prompt, reply = (
        field(usage, f"{side}_tokens_details", dict) for side in ("prompt", "completion")
    )
    return Usage(
        field(usage, "prompt_tokens", int),
        field(usage, "completion_tokens", int),
        field(prompt, "cached_tokens", int),
        reasoning_tokens=field(reply, "reasoning_tokens", int),
    )


def _delta(choice: Any, chunk: Json) -> Delta:
    change = field(choice, "delta", dict)
    # It becomes a metric's label.
    if (reason := field(choice, "finish_reason", str)) and not _REASON.fullmatch(reason):
        raise ValueError("no finish reason")
    return Delta(
        index=field(choice, "index", int),
        text=field(choice, "text", str) or field(change, "content", str),
        tokens=_numbered(_tokens(field(choice, "logprobs", dict)), _ids(choice, "token_ids")),
        finish_reason=reason or None,
        stop_reason=stop if isinstance(stop := choice.get("stop_reason"), str) else None,
        reasoning=field(change, "reasoning", str) or field(change, "reasoning_content", str),
        tool_calls=[_call(call) for call in field(change, "tool_calls", list)],
        prompt_ids=_ids(chunk, "prompt_token_ids") or _ids(choice, "prompt_token_ids") or (),
        media_digest=field(chunk, "media_digest", str) or None,
    )


def _ids(node: Any, key: str) -> list[int]:
    return [checked(each, int) for each in field(node, key, list)]


def _numbered(scored: list[TokenInfo], ids: list[int]) -> list[TokenInfo]:
    """The ids are those of the last tokens, since an echo's come first."""
    tokens = scored or [TokenInfo(-1, b"") for _ in ids]
    for token, number in zip(reversed(tokens), reversed(ids), strict=False):
        token.id = number
    return tokens


def _call(call: Any) -> ToolCall:
    function = field(call, "function", dict)
    name, arguments = optional(function.get("name"), str), field(function, "arguments", str)
    return ToolCall(field(call, "index", int), field(call, "id", str) or None, name, arguments)


def _tokens(logprobs: Json) -> list[TokenInfo]:
    if "tokens" not in logprobs:
        return [_chat_token(entry) for entry in field(logprobs, "content", list)]
    texts, scores, offsets = (
        field(logprobs, name, list) for name in ("tokens", "token_logprobs", "text_offset")
    )
    tops = field(logprobs, "top_logprobs", list) or [None] * len(texts)
    return [
        _token(text, logprob, top=_alternatives(top), offset=checked(offset, int))
        for text, logprob, top, offset in zip(texts, scores, tops, offsets, strict=True)
    ]


def _token(text: Any, logprob: Any, **more: Any) -> TokenInfo:
    return TokenInfo(-1, checked(text, str).encode(), optional(logprob, float), **more)


def _alternatives(top: Any) -> list[TokenInfo]:
    return [_token(*each) for each in (optional(top, dict) or {}).items()]


def _chat_token(entry: Any) -> TokenInfo:
    top = [_chat_token(each) for each in field(entry, "top_logprobs", list)]
    spelling = bytes(checked(byte, int) for byte in field(entry, "bytes", list))
    text = checked(entry.get("token"), str).encode()
    return TokenInfo(-1, spelling or text, optional(entry.get("logprob"), float), top=top)
