"""Checks a request against one model, and turns it into sequences for the scheduler."""

from __future__ import annotations

import secrets

from backends.errors import RequestError, StartupError
from backends.local.choice import Choice, Sink
from backends.local.options import SAMPLING_DEFAULTS, LocalOptions
from backends.local.prompts import (
    EncodedPrompt,
    PromptEncoder,
    check_token_ids,
    context_exceeded,
    prompt_field,
)
from backends.models.source import ModelSource
from backends.request import MAX_TOP_LOGPROBS, GenerationRequest
from backends.sampling import Recipe, SamplingParams, check_number, noise_key
from backends.text.template import ChatTemplate
from scheduler.sequence import Sequence


def sampling_defaults(source: ModelSource, options: LocalOptions) -> SamplingParams:
    given = source.generation_config
    defaults = {name: given[name] for name in SAMPLING_DEFAULTS if name in given}
    if given.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        return SamplingParams(**defaults | options.sampling_overrides)
    except RequestError as error:
        raise StartupError(f"in the model's generation config, {error}") from error


class Admission:
    def __init__(
        self, source: ModelSource, options: LocalOptions, vocabulary: int, context_length: int
    ) -> None:
        self._tokenizer = tokenizer = source.tokenizer
        self._vocabulary, self._context_length = vocabulary, context_length
        self._eos_ids = frozenset(token for token in source.eos_ids if 0 <= token < vocabulary)
        self._defaults, self._cap = sampling_defaults(source, options), options.max_tokens_cap
        defaults = options.default_chat_template_kwargs
        template = ChatTemplate(tokenizer, defaults) if tokenizer else None
        self.encoder = PromptEncoder(tokenizer, template, vocabulary, context_length)

    def sequences(self, request: GenerationRequest, sink: Sink) -> list[Sequence]:
        self._check(request)
        params = request.sampling.with_defaults(self._defaults)
        stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else self._eos_ids)}
        scores_prompt = request.prompt_logprobs is not None
        sequences: list[Sequence] = []
        for prompt in request.prompts:
            encoded = self.encoder.encode(prompt, add_special_tokens=request.add_special_tokens)
            max_tokens = self._max_tokens(request, encoded, prompt_field(prompt))
            seed = secrets.randbits(64) if params.seed is None else params.seed
            for choice in range(request.n):
                recipe = Recipe(
                    params,
                    noise_key(seed, choice),
                    tuple(stop_ids),
                    request.logprobs,
                    request.prompt_logprobs,
                    request.probe_ids,
                )
                listener = Choice(
                    len(sequences),
                    encoded,
                    recipe,
                    self._tokenizer,
                    sink,
                    return_prompt=request.return_prompt or scores_prompt,
                )
                sequence = Sequence(
                    encoded.ids,
                    max_tokens,
                    listener,
                    context=recipe,
                    salt=request.cache_salt.encode(),
                    score_from=request.score_from if scores_prompt else None,
                )
                sequences.append(sequence)
        return sequences

    def _check(self, request: GenerationRequest) -> None:
        params = request.sampling
        check_token_ids(params.logit_bias, self._vocabulary, "logit_bias")
        check_token_ids(params.stop_token_ids, self._vocabulary, "stop_token_ids")
        check_token_ids(request.probe_ids, self._vocabulary, "token_ids_logprob")
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(request, name)) is not None:
                check_number(name, count, 0, min(MAX_TOP_LOGPROBS, self._vocabulary), whole=True)
        if params.stop and self._tokenizer is None:
            raise RequestError("stop strings need a tokenizer; use stop_token_ids", param="stop")

    def _max_tokens(self, request: GenerationRequest, prompt: EncodedPrompt, param: str) -> int:
        params, length = request.sampling, len(prompt.ids)
        room, wanted = self._context_length - length, params.max_tokens
        if wanted is None:
            # A default yields to min_tokens and to the limits; a client's own number never does.
            default = max(request.default_max_tokens or room, params.min_tokens)
            wanted = max(1, min(default, room, self._cap or room))
        if self._cap and wanted > self._cap:
            message = f"max_tokens is {wanted}, but this model allows at most {self._cap}"
            raise RequestError(message, param="max_tokens")
        if wanted > room:
            detail = (
                f"you requested {length + wanted} tokens "
                f"({length} in the {param}, {wanted} in the completion)"
            )
            raise context_exceeded(self._context_length, detail, param)
        if params.min_tokens > wanted:
            message = f"min_tokens is {params.min_tokens}, but at most {wanted} can be generated"
            raise RequestError(message, param="min_tokens")
        return wanted
