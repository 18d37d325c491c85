"""What is asked of a backend."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, Literal, TypeAlias

from backends.contract.allowance import UNLIMITED, Allowance
from backends.contract.errors import RequestError
from backends.contract.json_text import parse_json_text
from backends.contract.sampling import SamplingParams

MAX_TOP_LOGPROBS = 20
TOOL_NAME = r"[A-Za-z0-9_.:-]{1,128}"
# The one argument of a tool that takes free text.
FREE_INPUT = "input"
ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Constraint:
    """A JSON schema, a regular expression, a list of choices, or a Lark or GBNF grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    # The request field to name in errors.
    param: str = "structured_outputs"

    @staticmethod
    def all_in(given: Mapping[str, Any], param: str) -> list[Constraint]:
        """From values by their kind; a schema may be JSON text."""
        found: list[Constraint] = []
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := given.get(kind)) is None:
                continue
            if kind == "json" and isinstance(value, str):
                with contextlib.suppress(ValueError):
                    value = parse_json_text(value)
            if not isinstance(value, {"json": dict, "choice": list}.get(kind, str)):
                raise RequestError(f"{param} has no valid {kind}", param=param)
            found.append(Constraint(kind, value, param))
        return found

    @staticmethod
    def only(constraints: Sequence[Constraint]) -> Constraint | None:
        if len(constraints) > 1:
            raise RequestError("a reply can follow only one constraint", param=constraints[1].param)
        return constraints[0] if constraints else None


@dataclass(frozen=True)
class Tools:
    """OpenAI's tool objects. With `only`, that is the one function that may be called."""

    definitions: Sequence[Mapping[str, Any]]
    choice: Literal["auto", "required"] = "auto"
    parallel: bool = True
    only: str | None = None
    # For some functions that have only a `FREE_INPUT`: its Lark grammar, or its "regex".
    input_grammars: Mapping[str, tuple[Literal["grammar", "regex"], str]] = field(
        default_factory=dict
    )
    # Further tools that may be called. The prompt does not list them: a tool search shows them.
    deferred: Sequence[Mapping[str, Any]] = ()

    @staticmethod
    def chosen(definitions: Any, choice: Any = "auto", parallel: bool = True) -> Tools | None:
        """From OpenAI's `tools` and `tool_choice`."""
        names = [_function_name(each, "tools") for each in definitions]
        if len(set(names)) < len(names):
            raise RequestError("two tools have the same name", param="tools")
        if choice not in ("auto", "none", "required"):
            if (only := _function_name(choice, "tool_choice")) not in names:
                message = "tool_choice names a function that tools lacks"
                raise RequestError(message, param="tool_choice")
            return Tools(definitions, "required", parallel=False, only=only)
        if choice == "required" and not names:
            raise RequestError('tool_choice "required" needs tools', param="tool_choice")
        return Tools(definitions, choice, parallel) if names and choice != "none" else None

    @property
    def callable(self) -> list[Mapping[str, Any]]:
        functions = (tool["function"] for tool in (*self.definitions, *self.deferred))
        return [function for function in functions if self.only in (None, function["name"])]


def _function_name(tool: Any, param: str) -> str:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("parameters") or {}, dict):
        name = function.get("name")
        if isinstance(name, str) and re.fullmatch(TOOL_NAME, name):
            return name
    shape = '{"type": "function", "function": {"name": ...}}'
    raise RequestError(f"{param} needs objects such as {shape}, with a valid name", param=param)


@dataclass(frozen=True)
class Chat:
    """A conversation, as OpenAI's message objects."""

    messages: Sequence[Mapping[str, Any]]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Tools | None = None
    thinking: bool | None = None
    reasoning_effort: str | None = None
    # Whether to drop the oldest turns until the prompt fits; None leaves it to the backend.
    truncate: bool | None = None
    # The ids that this chat had in an earlier run. Templates may differ by the day.
    pinned_ids: Sequence[int] | None = None
    # The most tokens that the model may think for.
    thinking_budget: int | None = None


Prompt: TypeAlias = str | Sequence[int] | Chat
Task: TypeAlias = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True)
class Pooling:
    """Asks for one delta with a `vector` for each prompt: its embedding or, with a `query`, its
    score as a document. The delta of a prompt that was cut finishes with "length"."""

    query: str | None = None
    # What a reranker that takes instructions is to look for.
    instruction: str | None = None
    # The name of one of the model's own prompts, such as "query".
    input_type: str | None = None
    dimensions: int | None = None
    # Whether to give vectors a length of one even if the model does not.
    normalise: bool = False
    truncate: bool = False
    # With `truncate`, fewer tokens of each text than the model could take.
    most_tokens: int | None = None
    # Whether an `input_type` that the model has no prompt for is refused, and not only reported.
    needs_prompt: bool = False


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
    constraint: Constraint | None = None
    cache_salt: str = ""
    # Who is asking. Tenants take turns in the queue, and share no cached prefixes.
    tenant: str = ""
    # Stands in for fresh randomness where `sampling.seed` is absent, so that a run can be repeated.
    fallback_seed: int | None = None
    # Whether the reply shows token ids, which a remote server does not give.
    needs_token_ids: bool = False
    # Names the HTTP request. Without tenants, running slots are shared evenly between calls.
    call: str = ""
    # Whether the body was large, so that preparing it should not hold up small ones.
    is_large: bool = False
    allowance: Allowance = UNLIMITED
    # The text after the gap that the model is to fill; each prompt is the text before it.
    suffix: str = ""
    # Call it, before entering ends, with the name of each hint that is not acted on.
    note_ignored: Callable[[str], object] = field(default=len, compare=False)
    # Whether a `max_tokens` that does not fit is lowered even with `clamp_max_tokens` off.
    clamps_max_tokens: bool = False
    # Only a backend whose `tasks` say so gets such a request.
    pooling: Pooling | None = None
    # For each choice, its first tokens in an earlier run. A backend may take them as given, and
    # still gives their deltas.
    known_tokens: Sequence[Sequence[int]] = ()
    # The id of the caller's key, even where it is the only one: a cache on disk outlives the keys.
    owner: str = ""

    @property
    def task(self) -> Task:
        if self.pooling is None:
            return "generate"
        return "embed" if self.pooling.query is None else "rerank"

    def seed_of(self, prompt_index: int) -> int:
        if self.sampling.seed is not None:
            return self.sampling.seed
        return (
            secrets.randbits(64)
            if self.fallback_seed is None
            else self.fallback_seed + prompt_index
        )

    @property
    def cache_scope(self) -> bytes:
        """Only requests with the same one share cached prefixes."""
        return sha256(repr((self.owner or self.tenant, self.cache_salt)).encode()).digest()

    def resumed(
        self, prompt_ids: Sequence[int] | None, known_tokens: Sequence[Sequence[int]]
    ) -> GenerationRequest:
        """With what an earlier run of it has shown."""
        prompts = self.prompts
        if prompt_ids and isinstance(chat := prompts[0], Chat):
            prompts = [replace(chat, pinned_ids=prompt_ids), *prompts[1:]]
        return replace(self, prompts=prompts, known_tokens=known_tokens)

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n
