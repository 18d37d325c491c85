"""What is asked of a backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from backends.sampling import SamplingParams

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Chat:
    """A conversation, as OpenAI's message objects."""

    messages: Sequence[Mapping[str, Any]]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


Prompt: TypeAlias = str | Sequence[int] | Chat


@dataclass(frozen=True)
class GenerationRequest:
    """Choice `c` of prompt `p` has the index `p * n + c`."""

    prompts: Sequence[Prompt]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    n: int = 1
    # Used when `sampling.max_tokens` is absent; None means the rest of the context.
    default_max_tokens: int | None = None
    add_special_tokens: bool = True
    # How many alternatives to list for each generated or prompt token; None for no logprobs.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # The index of the first prompt token to score.
    score_from: int = 1
    # Tokens whose logprob is wanted at every scored position.
    probe_ids: tuple[int, ...] = ()
    return_prompt: bool = False
    cache_salt: str = ""

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n
