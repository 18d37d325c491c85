"""The defaults that a model's files and the operator's settings give to its requests."""

from __future__ import annotations

from backends.contract.errors import RequestError, StartupError
from backends.contract.sampling import TUNING_FIELDS, SamplingParams
from backends.models.source import ModelSource
from backends.runtime.options import LocalOptions


def sampling_defaults(source: ModelSource, options: LocalOptions) -> SamplingParams:
    """Return the operator's sampling values, and else those of the model's generation config."""
    given = source.generation_config
    defaults = {name: given[name] for name in TUNING_FIELDS if name in given}
    if given.get("do_sample") is False:
        defaults["temperature"] = 0
    stops = given.get("stop_strings") if source.tokenizer else None
    try:
        own = SamplingParams.parse(stop=stops or (), seed=source.seed, **defaults)
        mode = options.logprobs_mode.lower()
        return SamplingParams(**options.sampling_overrides, logprobs_mode=mode).with_defaults(own)
    except RequestError as error:
        raise StartupError(f"in the model's generation config or Modelfile, {error}") from error


def system_prompt_of(source: ModelSource, options: LocalOptions) -> str:
    """Return the system prompt for chats that have none: the operator's, or else the model's."""
    return source.system_prompt if options.system_prompt is None else options.system_prompt
