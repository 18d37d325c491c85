"""The sampling fields, which every API takes under the names that each server gives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import orjson
from pydantic import Field, field_validator

from backends.contract.sampling import TUNING_FIELDS, SamplingParams
from gateway.http.fields import Counted, Integer, WireModel, agreed

_PASSED_ON = (
    *TUNING_FIELDS,
    "dry_sequence_breakers",
    "ignore_eos",
    "skip_special_tokens",
    "logprobs_mode",
)
_ALIASES = {
    "seed": "sampling_seed",
    "min_tokens": "min_new_tokens",
    "include_stop_str_in_output": "no_stop_trim",
}


class SamplingFields(WireModel):
    refused_unless: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "tfs_z": (1,),
        "top_a": (0,),
        "dynatemp_range": (0,),
        "mirostat": (0,),
        "mirostat_mode": (0,),
        "no_repeat_ngram_size": (0,),
        "repetition_penalty_range": (0,),
        "logprob_token_ids": ([],),
        "lora_request": (),
        "return_hidden_states": (False,),
    }
    counted: ClassVar[Mapping[str, Counted]] = {
        "stop": Counted(limit="stop_strings", noun="stop strings"),
        "stop_token_ids": Counted(limit="bias_entries", noun="entries in stop_token_ids"),
        "logit_bias": Counted(limit="bias_entries", noun="entries in logit_bias"),
    }

    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: Integer | None = None
    stop: str | list[str] = []
    stop_token_ids: list[Integer] = []
    min_tokens: Integer | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool = True
    logit_bias: dict[str, float] = {}
    logprobs_mode: str | None = Field(
        default=None, description="raw_logprobs, or processed_logprobs: those after all samplers."
    )
    # llama.cpp's and SGLang's names.
    min_new_tokens: Integer | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Integer | None = None
    sampling_seed: Integer | None = None
    no_stop_trim: bool | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Integer | None = None
    dry_penalty_last_n: Integer | None = None
    dry_sequence_breakers: list[str] | None = None

    @field_validator("dry_sequence_breakers", mode="before")
    @classmethod
    def _breakers_from_json(cls, given: Any) -> Any:
        """Front ends for text-generation-webui send the list as JSON text."""
        return orjson.loads(given or "[]") if isinstance(given, str) else given

    def sampling(self, max_tokens: int | None) -> SamplingParams:
        given = {name: getattr(self, name) for name in _PASSED_ON}
        for name, alias in _ALIASES.items():
            given[name] = agreed(**{name: getattr(self, name), alias: getattr(self, alias)})
        return SamplingParams.parse(
            max_tokens=max_tokens,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            logit_bias=self.logit_bias,
            **{name: value for name, value in given.items() if value is not None},
        )
