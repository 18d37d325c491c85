"""What the APIs that came after chat completions share on their way to a `Chat`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from backends.contract.request import GenerationRequest, Prompt
from backends.contract.sampling import SamplingParams
from gateway.config.schema import Limits
from gateway.dialects.limits import check_limits
from gateway.dialects.reply import Json

# A model that cannot think has no use for this variable, and reports it instead of refusing.
THINK_IF_ABLE = {"enable_thinking": True}
THINKING_SWITCH = "chat_template_kwargs.enable_thinking"
# From a sealed thought to its text, or to nothing.
OpenSeal = Callable[[str], str]


def one_choice(
    prompt: Prompt, sampling: SamplingParams, limits: Limits, **more: Any
) -> GenerationRequest:
    """Agents ask for as many tokens with any prompt, so the number is only a ceiling."""
    request = GenerationRequest([prompt], sampling, clamps_max_tokens=True, **more)
    check_limits([request], limits)
    return request


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Json:
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


def past_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(source: str, detail: str | None = None) -> Json:
    return {
        "type": "image_url",
        "image_url": {"url": source} | ({"detail": detail} if detail else {}),
    }


def file_part(filename: str | None, data: str | None) -> Json:
    given = {"filename": filename, "file_data": data}
    return {"type": "file", "file": {key: value for key, value in given.items() if value}}


def content_of(parts: list[Json]) -> str | list[Json]:
    """Some upstream servers take only a string."""
    is_text = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_text else parts


def objects_under(node: Any, *keys: str) -> Iterator[Json]:
    """Of a body that is not yet validated: the objects in the list under any of these keys."""
    for key in keys if isinstance(node, dict) else ():
        if isinstance(listed := node.get(key), list):
            yield from (each for each in listed if isinstance(each, dict))
