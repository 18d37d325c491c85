"""The bodies of POST /completion and POST /infill."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, field_validator

from backends.contract.errors import RequestError
from backends.contract.request import GenerationRequest, Prompt, SourceFile
from backends.contract.sampling import PROCESSED_LOGPROBS, RAW_LOGPROBS
from gateway.config.schema import Limits
from gateway.dialects.limits import check_limits, check_top_logprobs
from gateway.dialects.llama_server.encoder import NativeEncoder
from gateway.dialects.openai.completions import prompts_in
from gateway.dialects.openai.constraints import ConstraintFields
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.sampling import SamplingFields
from gateway.http.fields import Counted, Integer, WireModel, agreed
from gateway.serving.job import Job

_LOWEST_BIAS = -100


class NativeFields(SamplingFields, ConstraintFields):
    refused_unless = {
        **SamplingFields.refused_unless,
        "samplers": (),
        "min_keep": (0, 1),
        "n_indent": (0,),
        "penalize_nl": (True,),
        "penalty_prompt": ("", []),
        "system_prompt": ("",),
        "lora": ([],),
        "image_data": ([],),
        "grammar_lazy": (False,),
        **dict.fromkeys(("banned_strings", "banned_regex", "banned_regex_case_insensitive"), ([],)),
    }
    reported_unless = {
        "cache_prompt": (True,),
        "id_slot": (-1,),
        "slot_id": (-1,),
        # A full context ends the reply; nothing is shifted out of it.
        "n_keep": (0,),
        "n_cache_reuse": (0,),
        # A reply must not depend on how busy the server is.
        "t_max_prompt_ms": (0,),
        "t_max_predict_ms": (0,),
        "timings_per_token": (False,),
        "return_progress": (False,),
        "mirostat_tau": (),
        "mirostat_eta": (),
    }

    model: str | None = None
    n_predict: Integer | None = None
    max_tokens: Integer | None = None
    n_cmpl: Integer = Field(1, description="Choices for each prompt.")
    n_probs: Integer = Field(0, description="Alternatives to list for each token, with logprobs.")
    post_sampling_probs: bool | None = Field(
        None, description="Give `n_probs` as probabilities after all samplers."
    )
    return_tokens: bool = Field(False, description="Add the reply's token ids, as `tokens`.")
    response_fields: list[str] = Field(
        [], max_length=64, description="The only fields to return, such as `timings/prompt_n`."
    )
    stream: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _bias_from_pairs(cls, given: Any) -> Any:
        """Read a list of [token, bias] too. A bias of false bans the token."""
        is_pairs = isinstance(given, list) and all(_is_pair(item) for item in given)
        if not (is_pairs or isinstance(given, dict)):
            return given
        pairs = given if is_pairs else given.items()
        return {str(token): _LOWEST_BIAS if bias is False else bias for token, bias in pairs}

    def request(self, prompts: Sequence[Prompt], limits: Limits) -> GenerationRequest:
        check_top_logprobs("n_probs", self.n_probs, limits)
        sampling = self.sampling(agreed(n_predict=self.n_predict, max_tokens=self.max_tokens))
        if self.post_sampling_probs is not None:
            implied = PROCESSED_LOGPROBS if self.post_sampling_probs else RAW_LOGPROBS
            mode = agreed(post_sampling_probs=implied, logprobs_mode=self.logprobs_mode)
            sampling = replace(sampling, logprobs_mode=mode)
        request = GenerationRequest(
            prompts,
            sampling,
            self.n_cmpl,
            logprobs=self.n_probs or None,
            constraint=self.constraint(),
            needs_token_ids=self.return_tokens or self.n_probs > 0,
            clamps_max_tokens=True,
        )
        check_limits([request], limits)
        return request

    def parsed(self, request: GenerationRequest, context: ParseContext) -> ParsedRequest:
        encoder = NativeEncoder(
            request,
            context.progress,
            with_tokens=self.return_tokens or self.stream,
            as_probs=bool(self.post_sampling_probs),
            only_fields=self.response_fields,
        )
        return ParsedRequest(Job(self.model, [request]), encoder, self.stream)


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2


class NativeCompletionBody(NativeFields):
    refused_unless = {**NativeFields.refused_unless, "input_prefix": ("",), "input_suffix": ("",)}

    prompt: str | list[Any]


class ExtraFile(WireModel):
    filename: str = Field("tmp", description="The file's name, which the model may be shown.")
    text: str


class InfillBody(NativeFields):
    counted = {**NativeFields.counted, "input_extra": Counted(limit="messages", noun="files")}

    input_prefix: str = Field(description="The text before the gap.")
    input_suffix: str = Field(description="The text after the gap.")
    input_extra: list[ExtraFile] = Field([], description="Other files, for the model to read.")
    prompt: str = Field("", description="More text before the gap, after `input_prefix`.")


def parse_completion(body: NativeCompletionBody, context: ParseContext) -> ParsedRequest:
    kinds = {type(part) for part in body.prompt} if isinstance(body.prompt, list) else set()
    if {int, str} <= kinds:
        message = "a prompt cannot mix text and token ids; tokenize the text with /tokenize"
        raise RequestError(message, param="prompt")
    return body.parsed(body.request(prompts_in(body.prompt), context.limits), context)


def parse_infill(body: InfillBody, context: ParseContext) -> ParsedRequest:
    request = replace(
        body.request([body.input_prefix + body.prompt], context.limits),
        suffix=body.input_suffix,
        always_infills=True,
        other_files=[SourceFile(file.filename, file.text) for file in body.input_extra],
    )
    return body.parsed(request, context)
