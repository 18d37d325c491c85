"""SGLang's `generate` arguments and results, shared by POST /generate and the Python API."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backends.contract.checks import check_number
from backends.contract.errors import RequestError, naming_prompt
from backends.contract.output import Delta, TokenInfo, Usage
from backends.contract.request import Constraint, GenerationRequest, Prompt
from backends.contract.sampling import NO_LIMIT, SamplingParams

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
    """Each field after `prompts` is one value for all prompts, or a list with one for each."""

    prompts: Sequence[Prompt]
    sampling_params: Any = None
    return_logprob: Any = False
    logprob_start_len: Any = None
    top_logprobs_num: Any = None
    token_ids_logprob: Any = None

    def requests(
        self, default_max_tokens: int | None, note_ignored: Callable[[str], object] | None = None
    ) -> list[GenerationRequest]:
        """With nobody to tell of a key that nobody defines, it is refused."""
        probes = self.token_ids_logprob
        shares_probes = not (isinstance(probes, list) and any(type(x) is not int for x in probes))
        columns = (
            self._for_each("sampling_params", self.sampling_params),
            self._for_each("return_logprob", self.return_logprob),
            self._for_each("logprob_start_len", self.logprob_start_len),
            self._for_each("top_logprobs_num", self.top_logprobs_num),
            self._for_each(
                "token_ids_logprob", [probes] * len(self.prompts) if shares_probes else probes
            ),
        )
        requests = []
        for index, (prompt, *values) in enumerate(zip(self.prompts, *columns, strict=True)):
            with naming_prompt(index, len(self.prompts)):
                requests.append(_request(prompt, default_max_tokens, note_ignored, *values))
        return requests

    def _for_each(self, name: str, value: Any) -> Sequence[Any]:
        if not isinstance(value, list | tuple):
            return [value] * len(self.prompts)
        if len(value) != len(self.prompts):
            message = f"{name} has {len(value)} values for {len(self.prompts)} prompts"
            raise RequestError(message, param=name)
        return value


def sglang_prompts(text: Any, input_ids: Any) -> tuple[list[Prompt], bool]:
    """The prompts, and whether they came as a batch."""
    if (text is None) == (input_ids is None):
        raise RequestError("give either text or input_ids", param="text")
    name, given, kinds = (
        ("input_ids", input_ids, (list, tuple)) if text is None else ("text", text, (str,))
    )
    batched = isinstance(given, list | tuple) and (not given or isinstance(given[0], kinds))
    prompts = list(given) if batched else [given]
    if not prompts or not all(isinstance(prompt, kinds) for prompt in prompts):
        raise RequestError(f"{name} must be one prompt or a list of prompts", param=name)
    return prompts, batched


def _request(
    prompt: Prompt,
    default_max_tokens: int | None,
    note_ignored: Callable[[str], object] | None,
    *values: Any,
) -> GenerationRequest:
    sampling, scored, start, top, probes = values
    if not isinstance(sampling or {}, Mapping):
        raise RequestError("sampling_params must be an object", param="sampling_params")
    given = {_RENAMED.get(k, k): v for k, v in (sampling or {}).items() if v is not None}
    n = given.pop("n", 1)
    shapes = {kind: _filled(given.pop(name, None)) for name, kind in _CONSTRAINTS.items()}
    for name in sorted(given.keys() - SamplingParams.__dataclass_fields__.keys(), key=str):
        _pass_over(name, given.pop(name), note_ignored)
    start, top = -1 if start is None else start, top or 0
    check_number("n", n, 1, _LARGEST, whole=True)
    check_number("logprob_start_len", start, -1, _LARGEST, whole=True)
    if not isinstance(probes or [], list | tuple):
        raise RequestError("token_ids_logprob must list token ids", param="token_ids_logprob")
    return GenerationRequest(
        [prompt],
        SamplingParams.parse(**given),
        n,
        default_max_tokens=None if given.get("max_tokens") == NO_LIMIT else default_max_tokens,
        logprobs=top if scored else None,
        prompt_logprobs=top if scored and start >= 0 else None,
        # SGLang lists the token at `start` itself, but without a score.
        score_from=start + 1,
        probe_ids=tuple(probes or ()) if scored else (),
        return_prompt=bool(scored),
        needs_token_ids=True,
        constraint=Constraint.only(Constraint.all_in(shapes, "sampling_params")),
    )


def _filled(value: Any) -> Any:
    return None if value == "" else value


def _pass_over(name: str, value: Any, note_ignored: Callable[[str], object] | None) -> None:
    if name in _REFUSED and not value:
        return
    if name in _REFUSED or not (note_ignored or name in _HINTS):
        message = f"sampling_params has the unsupported key {name!r:.60}"
        advice = f"; use {_REFUSED[name]}" if name in _REFUSED else ""
        raise RequestError(message + advice, param="sampling_params")
    if note_ignored:
        note_ignored(f"sampling_params.{name}")


def sglang_result(request: GenerationRequest, choice: Delta, *, with_text: bool) -> dict[str, Any]:
    usage = choice.usage or Usage()
    finish: dict[str, Any] | None = None
    if choice.finish_reason == "length":
        finish = {"type": "length", "length": usage.completion_tokens}
    elif choice.finish_reason:
        finish = {"type": "stop", "matched": choice.stop_reason}
    meta = {
        "id": uuid.uuid4().hex,
        "finish_reason": finish,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
    }
    if request.logprobs is not None:
        prompt = choice.prompt.tokens[request.score_from - 1 :] if choice.prompt else []
        meta |= _logprobs("input", prompt, request, with_text)
        meta |= _logprobs("output", choice.tokens, request, with_text)
    result = {"text": choice.text, "output_ids": [t.id for t in choice.tokens], "meta_info": meta}
    calls = [
        {
            "id": each.id,
            "type": "function",
            "function": {"name": each.name, "arguments": each.arguments},
        }
        for each in choice.tool_calls
    ]
    parts = {"reasoning": choice.reasoning, "tool_calls": calls}
    return result | {key: value for key, value in parts.items() if value}


def _logprobs(
    side: str, tokens: Sequence[TokenInfo], request: GenerationRequest, with_text: bool
) -> dict[str, Any]:
    def entries(listed: Sequence[TokenInfo]) -> list[tuple[float | None, int, str | None]]:
        return [(each.logprob, each.id, each.text if with_text else None) for each in listed]

    found: dict[str, Any] = {
        f"{side}_token_logprobs": entries(tokens),
        f"{side}_top_logprobs": [None if t.logprob is None else entries(t.top) for t in tokens],
    }
    if request.probe_ids:
        probed = [None if token.logprob is None else entries(token.probed) for token in tokens]
        found[f"{side}_token_ids_logprobs"] = probed
    return found
