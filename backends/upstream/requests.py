"""Writes a request as OpenAI's JSON."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from backends.contract.errors import RequestError
from backends.contract.request import Chat, Constraint, GenerationRequest, Tools
from backends.contract.sampling import (
    LLAMA_CPP_SAMPLERS,
    NO_LIMIT,
    PROCESSED_LOGPROBS,
    SamplingParams,
)

_OPENAI_FIELDS = {
    "messages",
    "prompt",
    "echo",
    "n",
    "max_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "logprobs",
    "top_logprobs",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "reasoning_effort",
    "suffix",
}
WINDOW_FIELDS = ("repeat_penalty", "repeat_last_n")
SAMPLER_FIELDS = tuple(
    name for switch, others in LLAMA_CPP_SAMPLERS.items() for name in (switch, *others)
)


def upstream_request(
    request: GenerationRequest,
    extensions: Collection[str] | None,
    *,
    has_window: bool = False,
    samplers: Collection[str] = (),
    has_logprobs_mode: bool = False,
) -> tuple[str, dict[str, Any]]:
    """Return the path and the body for a request.

    `extensions` are the fields beyond OpenAI's that the server honours, or None for all of vLLM's.
    `has_window` says whether it honours the `WINDOW_FIELDS`, and `samplers` lists which of the
    `LLAMA_CPP_SAMPLERS` it has. vLLM has `logprobs_mode` only as a flag, and would drop the field.
    """
    if request.needs_token_ids:
        raise RequestError("an upstream server gives no token ids or prompt_logprobs")
    sampling = request.sampling if has_window else _without_window(request.sampling)
    sampling = _with_only(samplers, sampling)
    if request.logprobs is None:
        sampling = replace(sampling, logprobs_mode=None)
    elif not has_logprobs_mode:
        sampling = _without_logprobs_mode(sampling)
    defaults = asdict(SamplingParams())
    body = {name: value for name, value in asdict(sampling).items() if value != defaults[name]}
    if request.n > 1:
        body["n"] = request.n
    body |= salt_field(request, extensions)
    if request.constraint:
        body |= _constraint(request.constraint)

    prompt = request.prompts[0]
    if isinstance(prompt, Chat):
        path = "chat/completions"
        body.setdefault("max_tokens", request.default_max_tokens or None)
        body |= _chat(prompt, request)
    else:
        path = "completions"
        # A completion without the field gets 16 tokens.
        body.setdefault("max_tokens", request.default_max_tokens or NO_LIMIT)
        body |= _completion(request)
    body = without_nulls(body)
    if extensions is not None:
        refuse_unknown(body.keys() - _OPENAI_FIELDS - set(extensions))
    return path, body


def salt_field(request: GenerationRequest, extensions: Collection[str] | None) -> dict[str, str]:
    if request.sender.tenant and (extensions is None or "cache_salt" in extensions):
        # To the upstream all our clients are one, so the salt keeps their prefixes apart.
        return {"cache_salt": f"{request.sender.tenant}/{request.cache_salt}"}
    return {"cache_salt": request.cache_salt} if request.cache_salt else {}


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def refuse_unknown(names: Collection[str]) -> None:
    """Refuse fields that the upstream is not known to honour. Most servers drop them in silence."""
    if names:
        message = f"the upstream server is not known to honour {min(names)}"
        raise RequestError(message, param=min(names), code="unsupported_parameter")


def _without_window(params: SamplingParams) -> SamplingParams:
    """Return the same penalties in vLLM's terms, or refuse those that it has no terms for."""
    if params.penalty_window is None:
        return params
    plain = replace(params, repeat_penalty=None, repeat_last_n=None)
    counts_tokens = bool(params.frequency_penalty or params.presence_penalty)
    repeats_in_window = params.repetition != 1 and params.repeat_last_n != NO_LIMIT
    if counts_tokens or repeats_in_window:
        name = "repeat_last_n" if params.repeat_penalty is None else "repeat_penalty"
        message = f"the upstream server is not known to honour {name}; use repetition_penalty"
        raise RequestError(message, param=name, code="unsupported_parameter")
    return replace(plain, repetition_penalty=params.repetition_penalty or params.repeat_penalty)


def _without_logprobs_mode(params: SamplingParams) -> SamplingParams:
    """Leave out the mode that other servers have by default, and refuse the other."""
    if params.logprobs_mode == PROCESSED_LOGPROBS:
        refuse_unknown(["logprobs_mode"])
    return replace(params, logprobs_mode=None)


def _with_only(samplers: Collection[str], params: SamplingParams) -> SamplingParams:
    """Leave out the settings of llama.cpp's other samplers, or refuse one that is on."""
    refuse_unknown([name for name in params.llama_cpp_samplers if name not in samplers])
    lacking: dict[str, Any] = {}
    for switch, others in LLAMA_CPP_SAMPLERS.items():
        if switch not in samplers:
            lacking |= dict.fromkeys((switch, *others))
    return replace(params, **lacking)


def resume_field(request: GenerationRequest) -> dict[str, Any]:
    """Return the field with which any twin of an exact tidemill can go on with the reply."""
    first = request.prompts[0]
    resume = {
        "seed": request.seed_of(0),
        "date": request.date,
        "prompt_token_ids": first.pinned_ids if isinstance(first, Chat) else None,
        "token_ids": request.known_tokens,
    }
    return {"resume": resume}


def _completion(request: GenerationRequest) -> dict[str, Any]:
    """Return a completion's own fields, but none that has its default value."""
    prompts = request.prompts
    fields: dict[str, Any] = {"prompt": prompts if len(prompts) > 1 else prompts[0]}
    if request.logprobs is not None:
        fields["logprobs"] = request.logprobs
    if request.other_files or (request.always_infills and not request.suffix):
        message = "a remote model fills a gap only before a suffix, and reads no other files"
        raise RequestError(message, param="suffix", code="unsupported_parameter")
    if request.suffix:
        fields["suffix"] = request.suffix
    if request.return_prompt:
        fields["echo"] = True
    if not request.add_special_tokens:
        fields["add_special_tokens"] = False
    return fields


def _chat(chat: Chat, request: GenerationRequest) -> dict[str, Any]:
    """Return a chat's own fields. Those with their default value are missing or None."""
    if chat.truncate:
        raise RequestError("an upstream backend cannot truncate", param="truncation")
    variables = dict(chat.template_kwargs)
    if chat.thinking:
        variables["enable_thinking"] = True
    fields: dict[str, Any] = {
        "messages": chat.messages,
        "reasoning_effort": "none" if chat.thinking is False else chat.reasoning_effort,
        "chat_template_kwargs": variables or None,
        "thinking_token_budget": chat.thinking_budget,
    }
    if request.logprobs is not None:
        fields["logprobs"] = True
        fields["top_logprobs"] = request.logprobs or None
    if not chat.add_generation_prompt:
        fields["add_generation_prompt"] = False
    if chat.continue_final_message:
        fields["continue_final_message"] = True
    if chat.tools:
        fields |= _tools(chat.tools)
    return fields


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
