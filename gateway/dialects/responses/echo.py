"""The settings that a response repeats, with every field that Open Responses requires."""

from __future__ import annotations

import orjson

from backends.contract.backend import BackendInfo
from backends.contract.sampling import SamplingParams
from gateway.dialects.responses.body import ResponsesBody, TextFormat
from gateway.dialects.responses.tools import ChosenTools, FunctionTool, OfferedTool
from gateway.http.documents import Json

_AS_GIVEN = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "store",
    "top_logprobs",
    "user",
)
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


def echoed_fields(body: ResponsesBody) -> Json:
    as_given = {name: getattr(body, name) for name in _AS_GIVEN}
    tools = [_tool(tool) for tool in body.tools]
    return as_given | {
        # Written once, since each ping repeats them.
        "tools": orjson.Fragment(orjson.dumps(tools)),
        "tool_choice": _tool_choice(body.tool_choice),
        "text": {"format": _text_format(body.text.format)},
        "reasoning": {"effort": body.reasoning.effort or body.reasoning_effort, "summary": None},
        "truncation": body.truncation or "disabled",
        "max_tool_calls": None,
        "background": False,
        "service_tier": "default",
    }


def applied_sampling(asked: SamplingParams, info: BackendInfo) -> Json:
    """Return the request's values, or else the model's. Null where an upstream does not tell."""
    applied = {}
    for name in _SAMPLING:
        value = getattr(asked, name)
        applied[name] = info.default_sampling.get(name) if value is None else value
    return applied


def _tool(tool: OfferedTool) -> Json:
    given = tool.model_dump(exclude_none=True)
    if isinstance(tool, FunctionTool):
        return {"description": None, "parameters": None, "strict": False} | given
    return given


def _tool_choice(choice: str | ChosenTools) -> str | Json:
    if isinstance(choice, str):
        return choice
    given = choice.model_dump(exclude_unset=True)
    if choice.type == "allowed_tools":
        return {"mode": choice.mode, "tools": []} | given
    return given


def _text_format(text_format: TextFormat) -> Json:
    given = text_format.model_dump(by_alias=True, exclude_none=True)
    if text_format.type == "json_schema":
        return {"name": "", "description": None, "strict": False} | given
    return given
