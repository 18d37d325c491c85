"""Builds messages, tools and requests, for the APIs that have shapes of their own for them."""

from __future__ import annotations

from typing import Any

from backends.contract.messages import (
    Content,
    ContentPart,
    FileContent,
    MediaUrl,
    MessageToolCall,
)
from backends.contract.request import Constraint, GenerationRequest, Prompt
from backends.contract.sampling import SamplingParams
from gateway.config.schema import Limits
from gateway.dialects.limits import check_limits
from gateway.http.documents import Json

# A model that cannot think has no use for this variable, and reports it instead of refusing.
THINK_IF_ABLE = {"enable_thinking": True}
THINKING_SWITCH = "chat_template_kwargs.enable_thinking"


def one_choice(
    prompt: Prompt,
    sampling: SamplingParams,
    limits: Limits,
    *,
    constraint: Constraint | None = None,
    logprobs: int | None = None,
    cache_salt: str = "",
    suffix: str = "",
) -> GenerationRequest:
    """Return the request for one reply to one prompt, after checking the limits."""
    request = GenerationRequest(
        [prompt],
        sampling,
        constraint=constraint,
        logprobs=logprobs,
        cache_salt=cache_salt,
        suffix=suffix,
        # Agents ask for as many tokens with any prompt, so the number is only a ceiling.
        clamps_max_tokens=True,
    )
    check_limits([request], limits)
    return request


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Json:
    """Return a tool's definition in OpenAI's shape."""
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    function = {key: value for key, value in given.items() if value is not None}
    return {"type": "function", "function": function}


def past_tool_call(tool_call_id: str, name: str, arguments: str) -> MessageToolCall:
    return {
        "id": tool_call_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def text_part(text: str) -> ContentPart:
    return {"type": "text", "text": text}


def image_part(source: str, detail: str | None = None) -> ContentPart:
    image_url: MediaUrl = {"url": source}
    if detail:
        image_url["detail"] = detail
    return {"type": "image_url", "image_url": image_url}


def file_part(filename: str | None, data: str | None, detail: str = "auto") -> ContentPart:
    file: FileContent = {}
    if filename:
        file["filename"] = filename
    if data:
        file["file_data"] = data
    if detail != "auto":
        file["detail"] = detail
    return {"type": "file", "file": file}


def content_of(parts: list[ContentPart]) -> Content:
    """Return the parts as one string if all are text, since some upstreams take nothing else."""
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts
