"""The replies of POST /completion and POST /infill, whole or as events."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from backends.contract.output import Delta, TokenInfo, Usage, json_logprob
from backends.contract.request import GenerationRequest
from backends.contract.sampling import TUNING_FIELDS
from backends.models import portable
from gateway.dialects.encoder import Encoder
from gateway.http.documents import Json
from gateway.serving.progress import Progress


class NativeEncoder(Encoder):
    varying_keys = ("timings", "tokens_cached")

    def __init__(
        self,
        request: GenerationRequest,
        progress: Progress,
        *,
        with_tokens: bool,
        as_probs: bool,
        only_fields: Sequence[str],
    ) -> None:
        super().__init__(progress)
        self._request = request
        self._with_tokens = with_tokens
        self._as_probs = as_probs
        self._only_fields = only_fields

    def whole(self, choices: list[Delta]) -> Any:
        results = [self._result(choice) for choice in choices]
        return results if len(results) > 1 else results[0]

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.tokens:
            yield self._output(delta) | {"stop": False}
        if delta.finish_reason:
            yield self._result(replace(delta, text="", tokens=[]))

    def _output(self, delta: Delta) -> Json:
        ids = [token.id for token in delta.tokens] if self._with_tokens else []
        output: Json = {"index": delta.index, "content": delta.text, "tokens": ids}
        if self._request.logprobs and delta.tokens:
            entry = _with_probs if self._as_probs else _with_logprobs
            output["completion_probabilities"] = list(map(entry, delta.tokens))
        return output

    def _result(self, choice: Delta) -> Json:
        usage = choice.usage or Usage()
        stop_type = _stop_type(choice)
        context_length = self.progress.backend_info().context_length
        tokens = usage.prompt_tokens + usage.completion_tokens
        result = self._output(choice) | {
            "stop": True,
            "model": self.progress.model,
            "stop_type": stop_type,
            # Older releases, and ik_llama.cpp, have these three instead.
            **{f"stopped_{kind}": kind == stop_type for kind in ("eos", "word", "limit")},
            "stopping_word": choice.stop_reason if stop_type == "word" else "",
            "truncated": bool(stop_type == "limit" and context_length and tokens >= context_length),
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "generation_settings": self._settings(),
            "timings": self._timings(usage),
            **self.progress.model_fields(),
        }
        if choice.receipt:
            result["receipt"] = choice.receipt.as_json()
        return _only(self._only_fields, result) if self._only_fields else result

    def _settings(self) -> Json:
        info = self.progress.backend_info()
        sampling = self._request.sampling
        given = {name: getattr(sampling, name) for name in (*TUNING_FIELDS, "seed")}
        return {
            **info.default_sampling,
            **{name: value for name, value in given.items() if value is not None},
            "n_predict": -1 if sampling.max_tokens is None else sampling.max_tokens,
            "n_ctx": info.context_length,
        }

    def _timings(self, usage: Usage) -> Json:
        progress = self.progress
        first_token_at = progress.first_token_at or time.perf_counter()
        prompt_seconds = first_token_at - progress.started - usage.queue_seconds
        decode_seconds = (progress.last_token_at or first_token_at) - first_token_at
        computed = usage.prompt_tokens - usage.cached_tokens
        # The first token comes with the prompt.
        decoded = max(0, usage.completion_tokens - 1)
        return {
            "cache_n": usage.cached_tokens,
            "prompt_n": computed,
            **_rates("prompt", computed, prompt_seconds),
            "predicted_n": usage.completion_tokens,
            **_rates("predicted", decoded, decode_seconds),
        }


def _stop_type(choice: Delta) -> str:
    if choice.finish_reason == "length":
        return "limit"
    return "word" if isinstance(choice.stop_reason, str) else "eos"


def _with_logprobs(token: TokenInfo) -> Json:
    best = [_named(other) | {"logprob": json_logprob(other)} for other in token.top]
    return _named(token) | {"logprob": json_logprob(token), "top_logprobs": best}


def _with_probs(token: TokenInfo) -> Json:
    """Return the shape for `post_sampling_probs`, which lists only tokens that could be drawn."""
    best = [_named(other) | {"prob": _prob(other)} for other in token.top]
    drawable = [entry for entry in best if entry["prob"] > 0]
    return _named(token) | {"prob": _prob(token), "top_probs": drawable}


def _prob(token: TokenInfo) -> float:
    assert token.logprob is not None
    return portable.exp(token.logprob)


def _named(token: TokenInfo) -> Json:
    return {"id": token.id, "token": token.text, "bytes": list(token.bytes)}


def _rates(phase: str, tokens: int, seconds: float) -> Json:
    is_measured = tokens > 0 and seconds > 0
    return {
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if is_measured else 0.0,
        f"{phase}_per_second": tokens / seconds if is_measured else 0.0,
    }


def _only(paths: Sequence[str], result: Json) -> Json:
    """Return the fields at these paths, such as timings/prompt_n, each under its path."""
    kept = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            kept[path] = value
    return kept
