"""The fields that chat and completion requests share."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from backends.contract.checks import check_number
from backends.contract.errors import RequestError
from backends.contract.receipt import check_date
from backends.contract.request import GenerationRequest, Prompt
from backends.contract.sampling import NO_LIMIT
from gateway.config.schema import Limits
from gateway.dialects.limits import check_limits, check_top_logprobs
from gateway.dialects.openai.constraints import ConstraintFields
from gateway.dialects.sampling import SamplingFields
from gateway.http.fields import Integer, WireModel, agreed


class StreamOptions(WireModel):
    reported_unless = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Resume(WireModel):
    """How a router has a reply go on that another replica began. It asks for token ids too."""

    seed: Integer = Field(description="Stands in for a missing `seed`.")
    date: str | None = Field(None, description="The time that the chat template is to see.")
    prompt_token_ids: list[int] = Field([], description="The ids that the chat had before.")
    token_ids: list[list[int]] = Field([], description="For each choice, its tokens so far.")


class GenerationBody(SamplingFields, ConstraintFields):
    refused_unless: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingFields.refused_unless,
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "n_probs": (0,),
        "stop_regex": ("", []),
        "lora": ([],),
        "lora_path": ("",),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "logits_processors": ([],),
        "custom_logit_processor": (),
        "guided_whitespace_pattern": (),
        "structural_tag": (),
        "truncate_prompt_tokens": (),
        "prompt_embeds": (),
    }
    reported_unless: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "priority": (0,),
        "cache_prompt": (True,),
        "spaces_between_special_tokens": (False,),
    }

    model: str | None = None
    n: Integer = 1
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    prompt_logprobs: Integer | None = None
    return_tokens_as_token_ids: bool = False
    return_token_ids: bool = False
    cache_salt: str = ""
    session_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    resume: Resume | None = None
    # llama.cpp's and SGLang's names.
    n_predict: Integer | None = None
    max_new_tokens: Integer | None = None

    @abc.abstractmethod
    def to_request(self, limits: Limits) -> GenerationRequest: ...

    def _base_request(self, prompts: Sequence[Prompt], limits: Limits) -> GenerationRequest:
        """Return the request as far as the shared fields decide it, after checking the limits."""
        if self.prompt_logprobs is not None:
            check_top_logprobs("prompt_logprobs", self.prompt_logprobs, limits)
        shows_ids = self.return_tokens_as_token_ids or self.return_token_ids
        constraint = self.constraint()
        request = GenerationRequest(
            prompts,
            self.sampling(self._max_tokens()),
            self.n,
            prompt_logprobs=self.prompt_logprobs,
            constraint=constraint,
            cache_salt=self.cache_salt,
            needs_token_ids=shows_ids or self.prompt_logprobs is not None,
        )
        check_limits([request], limits)
        if self.resume is None:
            return request
        if len(self.resume.token_ids) > request.choices:
            raise RequestError("resume has tokens for more choices than there are", param="resume")
        check_date(self.resume.date, "resume.date")
        seeded = replace(request, fallback_seed=self.resume.seed, date=self.resume.date)
        return seeded.resumed(self.resume.prompt_token_ids, self.resume.token_ids)

    @property
    def shows_token_ids(self) -> bool:
        return self.return_token_ids or self.resume is not None

    def _max_tokens(self) -> int | None:
        names = ("max_tokens", "max_completion_tokens", "n_predict", "max_new_tokens")
        given: dict[str, int | None] = {name: getattr(self, name) for name in names}
        for name, count in given.items():
            check_number(name, count or 0, NO_LIMIT, 2**31 - 1, whole=True)
        return agreed(**given)
