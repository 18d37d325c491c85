"""SGLang's `generate` arguments and results, shared by POST /generate and the Python API."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from backends.contract.checks import check_number
from backends.contract.errors import RequestError, naming_prompt
from backends.contract.output import Delta, TokenInfo, ToolCall, Usage, json_logprob
from backends.contract.request import Constraint, GenerationRequest, Prompt
from backends.contract.sampling import NO_LIMIT, SamplingParams
from backends.contract.sender import IgnoredFields

DEFAULT_MAX_NEW_TOKENS = 128
_LARGEST = 2**31 - 1
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
    "n_predict": "max_tokens",
}
# Each with the nearest thing that works.
_REFUSED = {
    "stop_regex": "stop",
    "structural_tag": "ebnf",
    "custom_params": "logit_bias",
    "no_repeat_ngram_size": "repetition_penalty",
    "repetition_penalty_range": "repeat_last_n",
}
_HINTS = ("spaces_between_special_tokens", "stream_interval")


@dataclass(frozen=True)
class SglangArguments:
    """The arguments of SGLang's `generate`.

    Each field after `prompts` is one value for all prompts, or a list with one for each.
    """

    prompts: Sequence[Prompt]
    sampling_params: Any = None
    return_logprob: Any = False
    logprob_start_len: Any = None
    top_logprobs_num: Any = None
    token_ids_logprob: Any = None

    def requests(
        self, default_max_tokens: int | None, ignored: IgnoredFields | None = None
    ) -> list[GenerationRequest]:
        """Return a request for each prompt. Without `ignored`, an unknown key is refused."""
        count = len(self.prompts)
        probe_ids = self.token_ids_logprob
        is_per_prompt = isinstance(probe_ids, list) and any(type(x) is not int for x in probe_ids)
        if not is_per_prompt:
            probe_ids = [probe_ids] * count
        rows = zip(
            self.prompts,
            self._per_prompt("sampling_params", self.sampling_params),
            self._per_prompt("return_logprob", self.return_logprob),
            self._per_prompt("logprob_start_len", self.logprob_start_len),
            self._per_prompt("top_logprobs_num", self.top_logprobs_num),
            self._per_prompt("token_ids_logprob", probe_ids),
            strict=True,
        )
        requests = []
        for index, row in enumerate(rows):
            with naming_prompt(index, count):
                requests.append(_PromptArguments(*row).request(default_max_tokens, ignored))
        return requests

    def _per_prompt(self, name: str, value: Any) -> Sequence[Any]:
        if not isinstance(value, list | tuple):
            return [value] * len(self.prompts)
        if len(value) != len(self.prompts):
            message = f"{name} has {len(value)} values for {len(self.prompts)} prompts"
            raise RequestError(message, param=name)
        return value


@dataclass(frozen=True)
class _PromptArguments:
    """The arguments for one prompt, not yet checked."""

    prompt: Prompt
    sampling_params: Any
    return_logprob: Any
    logprob_start_len: Any
    top_logprobs_num: Any
    token_ids_logprob: Any

    def request(
        self, default_max_tokens: int | None, ignored: IgnoredFields | None
    ) -> GenerationRequest:
        given = _with_our_names(self.sampling_params)
        n = given.pop("n", 1)
        constraints = {}
        for name, kind in _CONSTRAINTS.items():
            value = given.pop(name, "")
            if value != "":
                constraints[kind] = value
        for name in sorted(given.keys() - SamplingParams.__dataclass_fields__.keys(), key=str):
            _refuse_or_report(name, given.pop(name), ignored)
        start = -1 if self.logprob_start_len is None else self.logprob_start_len
        probe_ids = self.token_ids_logprob or ()
        check_number("n", n, 1, _LARGEST, whole=True)
        check_number("logprob_start_len", start, -1, _LARGEST, whole=True)
        if not isinstance(probe_ids, list | tuple):
            raise RequestError("token_ids_logprob must list token ids", param="token_ids_logprob")
        if given.get("max_tokens") == NO_LIMIT:
            default_max_tokens = None
        request = GenerationRequest(
            [self.prompt],
            SamplingParams.parse(**given),
            n,
            default_max_tokens=default_max_tokens,
            # SGLang lists the token at `start` itself, but without a score.
            score_from=start + 1,
            needs_token_ids=True,
            constraint=Constraint.only(Constraint.all_in(constraints, "sampling_params")),
        )
        if not self.return_logprob:
            return request
        alternatives = self.top_logprobs_num or 0
        return replace(
            request,
            logprobs=alternatives,
            prompt_logprobs=alternatives if start >= 0 else None,
            probe_ids=tuple(probe_ids),
            return_prompt=True,
        )


def sglang_prompts(
    text: Any, input_ids: Any, *, may_be_empty: bool = False
) -> tuple[list[Prompt], bool]:
    """Return the prompts, and whether they came as a batch."""
    if (text is None) == (input_ids is None):
        raise RequestError("give either text or input_ids", param="text")
    if text is None:
        return _as_batch("input_ids", input_ids, (list, tuple), may_be_empty)
    return _as_batch("text", text, (str,), may_be_empty)


def _as_batch(
    name: str, given: Any, prompt_types: tuple[type, ...], may_be_empty: bool
) -> tuple[list[Prompt], bool]:
    is_list = isinstance(given, list | tuple)
    is_batch = is_list and (not given or isinstance(given[0], prompt_types))
    prompts = list(given) if is_batch else [given]
    refusal = f"{name} must be one prompt or a list of prompts"
    if not (prompts or may_be_empty):
        raise RequestError(refusal, param=name)
    for index, prompt in enumerate(prompts):
        if not isinstance(prompt, prompt_types):
            with naming_prompt(index, len(prompts)):
                raise RequestError(refusal, param=name)
    return prompts, is_batch


def _with_our_names(sampling_params: Any) -> dict[str, Any]:
    """Return the sampling parameters that have a value, under the names of `SamplingParams`."""
    given: Mapping[str, Any] = sampling_params or {}
    if not isinstance(given, Mapping):
        raise RequestError("sampling_params must be an object", param="sampling_params")
    return {_RENAMED.get(name, name): value for name, value in given.items() if value is not None}


def _refuse_or_report(name: str, value: Any, ignored: IgnoredFields | None) -> None:
    """Deal with a key of `sampling_params` that we do not act on."""
    refusal = f"sampling_params has the unsupported key {name!r:.60}"
    if name in _REFUSED:
        if value:
            raise RequestError(f"{refusal}; use {_REFUSED[name]}", param="sampling_params")
    elif ignored is not None:
        ignored.add(f"sampling_params.{name}")
    elif name not in _HINTS:
        raise RequestError(refusal, param="sampling_params")


def sglang_result(
    request: GenerationRequest, choice: Delta, *, with_text: bool, for_json: bool = False
) -> dict[str, Any]:
    """Return SGLang's result for a choice. `with_text` spells out the tokens in its logprobs."""
    usage = choice.usage or Usage()
    meta_info = {
        "id": uuid.uuid4().hex,
        "finish_reason": _finish_reason(choice, usage),
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
    }
    if request.logprobs is not None:
        prompt = choice.prompt.tokens[request.score_from - 1 :] if choice.prompt else []
        meta_info |= _logprobs("input", prompt, request, with_text, for_json)
        meta_info |= _logprobs("output", choice.tokens, request, with_text, for_json)
    if choice.receipt:
        meta_info["receipt"] = choice.receipt.as_json()
    output_ids = [token.id for token in choice.tokens]
    result = {"text": choice.text, "output_ids": output_ids, "meta_info": meta_info}
    if choice.reasoning:
        result["reasoning"] = choice.reasoning
    if choice.tool_calls:
        result["tool_calls"] = [_tool_call(tool_call) for tool_call in choice.tool_calls]
    return result


def _finish_reason(choice: Delta, usage: Usage) -> dict[str, Any] | None:
    if not choice.finish_reason:
        return None
    if choice.finish_reason == "length":
        return {"type": "length", "length": usage.completion_tokens}
    return {"type": "stop", "matched": choice.stop_reason}


def _tool_call(tool_call: ToolCall) -> dict[str, Any]:
    function = {"name": tool_call.name, "arguments": tool_call.arguments}
    return {"id": tool_call.id, "type": "function", "function": function}


def _logprobs(
    side: str,
    tokens: Sequence[TokenInfo],
    request: GenerationRequest,
    with_text: bool,
    for_json: bool,
) -> dict[str, Any]:
    """Return the logprob fields of `meta_info` for one `side`: "input" or "output"."""
    logprob = json_logprob if for_json else attrgetter("logprob")

    def entries(listed: Sequence[TokenInfo]) -> list[tuple[float | None, int, str | None]]:
        return [(logprob(token), token.id, token.text if with_text else None) for token in listed]

    top = [None if token.logprob is None else entries(token.top) for token in tokens]
    fields: dict[str, Any] = {
        f"{side}_token_logprobs": entries(tokens),
        f"{side}_top_logprobs": top,
    }
    if request.probe_ids:
        probed = [None if token.logprob is None else entries(token.probed) for token in tokens]
        fields[f"{side}_token_ids_logprobs"] = probed
    return fields
