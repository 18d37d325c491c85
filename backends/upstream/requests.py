"""Writes a request as OpenAI's JSON."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from backends.contract.errors import RequestError
from backends.contract.request import Chat, Constraint, GenerationRequest, Tools
from backends.contract.sampling import NO_LIMIT, SamplingParams

_OPENAI_FIELDS = {
    *("messages", "prompt", "echo", "n", "max_tokens", "temperature", "top_p", "seed", "stop"),
    *("frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    "suffix",
}
WINDOW_FIELDS = ("repeat_penalty", "repeat_last_n")


def upstream_request(
    request: GenerationRequest, extensions: Collection[str] | None, *, has_window: bool = False
) -> tuple[str, dict[str, Any]]:
    """The path and the body. `extensions` are the fields beyond OpenAI's that the server honours
    (None for all of vLLM's). Most servers drop others in silence, so they are refused here.
    `has_window` says whether it honours the `WINDOW_FIELDS`."""
    if request.needs_token_ids:
        raise RequestError("an upstream server gives no token ids or prompt_logprobs")
    sampling = request.sampling if has_window else _without_window(request.sampling)
    defaults = asdict(SamplingParams())
    body = {name: value for name, value in asdict(sampling).items() if value != defaults[name]}
    body |= {"n": request.n if request.n > 1 else None, "cache_salt": request.cache_salt or None}
    body |= _constraint(request.constraint) if request.constraint else {}
    first = request.prompts[0]
    # A completion without the field gets 16 tokens.
    unlimited = None if isinstance(first, Chat) else NO_LIMIT
    body.setdefault("max_tokens", request.default_max_tokens or unlimited)
    body |= _chat(first, request) if isinstance(first, Chat) else _completion(request)
    if request.sender.tenant and (extensions is None or "cache_salt" in extensions):
        body["cache_salt"] = f"{request.sender.tenant}/{request.cache_salt}"
    body = {name: value for name, value in body.items() if value is not None}
    if extensions is not None and (unknown := body.keys() - _OPENAI_FIELDS - set(extensions)):
        message = f"the upstream server is not known to honour {min(unknown)}"
        raise RequestError(message, param=min(unknown), code="unsupported_parameter")
    return "chat/completions" if isinstance(first, Chat) else "completions", body


def _without_window(params: SamplingParams) -> SamplingParams:
    """Returns the same penalties in vLLM's terms, or refuses those that it has no terms for."""
    if params.penalty_window is None:
        return params
    plain = replace(params, repeat_penalty=None, repeat_last_n=None)
    counts_tokens = bool(params.frequency_penalty or params.presence_penalty)
    if counts_tokens or (params.repetition != 1 and params.repeat_last_n != NO_LIMIT):
        name = "repeat_last_n" if params.repeat_penalty is None else "repeat_penalty"
        message = f"the upstream server is not known to honour {name}; use repetition_penalty"
        raise RequestError(message, param=name, code="unsupported_parameter")
    return replace(plain, repetition_penalty=params.repetition_penalty or params.repeat_penalty)


def resume_field(request: GenerationRequest) -> dict[str, Any]:
    """For an exact tidemill, from the first attempt on: then any twin can go on with the reply."""
    first = request.prompts[0]
    resume = {
        "seed": request.seed_of(0),
        "prompt_token_ids": first.pinned_ids if isinstance(first, Chat) else None,
        "token_ids": request.known_tokens,
    }
    return {"resume": resume}


def _completion(request: GenerationRequest) -> dict[str, Any]:
    return {
        "prompt": request.prompts if len(request.prompts) > 1 else request.prompts[0],
        "logprobs": request.logprobs,
        "suffix": request.suffix or None,
        "echo": request.return_prompt or None,
        "add_special_tokens": None if request.add_special_tokens else False,
    }


def _chat(chat: Chat, request: GenerationRequest) -> dict[str, Any]:
    variables = dict(chat.template_kwargs) | ({"enable_thinking": True} if chat.thinking else {})
    if chat.truncate:
        raise RequestError("an upstream backend cannot truncate", param="truncation")
    return {
        "messages": chat.messages,
        "logprobs": None if request.logprobs is None else True,
        "top_logprobs": request.logprobs or None,
        "reasoning_effort": "none" if chat.thinking is False else chat.reasoning_effort,
        "chat_template_kwargs": variables or None,
        "thinking_token_budget": chat.thinking_budget,
        "add_generation_prompt": None if chat.add_generation_prompt else False,
        "continue_final_message": chat.continue_final_message or None,
    } | (_tools(chat.tools) if chat.tools else {})


def _tools(tools: Tools) -> dict[str, Any]:
    if tools.input_grammars:
        raise RequestError("an upstream server cannot enforce a tool's grammar", param="tools")
    named = {"type": "function", "function": {"name": tools.only}}
    return {
        "tools": [*tools.definitions, *tools.deferred],
        "tool_choice": named if tools.only else tools.choice,
        "parallel_tool_calls": None if tools.parallel else False,
    }


def _constraint(constraint: Constraint) -> dict[str, Any]:
    if constraint.kind != "json":
        return {"structured_outputs": {constraint.kind: constraint.value}}
    if constraint.value == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    schema = {"name": "reply", "schema": constraint.value}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}
