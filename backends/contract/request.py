"""What is asked of a backend."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import accumulate
from typing import Any, Literal, TypeAlias

from backends.contract.errors import RequestError
from backends.contract.json_text import parse_json_text
from backends.contract.messages import Message
from backends.contract.questions import Decision, message_of
from backends.contract.receipt import Receipt
from backends.contract.sampling import SamplingParams
from backends.contract.sender import Sender
from backends.contract.speech import Transcription

MAX_TOP_LOGPROBS = 128
TOOL_NAME = r"[A-Za-z0-9_.:-]{1,128}"
# The one argument of a tool that takes free text.
FREE_INPUT = "input"
_TYPE_OF_CONSTRAINT = {"json": dict, "regex": str, "choice": list, "grammar": str}


@dataclass(frozen=True)
class Constraint:
    """A JSON schema, a regular expression, a list of choices, or a Lark or GBNF grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    # The request field to name in errors.
    param: str = "structured_outputs"

    @staticmethod
    def all_in(given: Mapping[str, Any], param: str) -> list[Constraint]:
        """Return a constraint for each kind that has a value. A schema may be JSON text."""
        constraints: list[Constraint] = []
        for kind in ("json", "regex", "choice", "grammar"):
            value = given.get(kind)
            if value is None:
                continue
            if kind == "json" and isinstance(value, str):
                with contextlib.suppress(ValueError):
                    value = parse_json_text(value)
            if not isinstance(value, _TYPE_OF_CONSTRAINT[kind]):
                raise RequestError(f"{param} has no valid {kind}", param=param)
            constraints.append(Constraint(kind, value, param))
        return constraints

    @staticmethod
    def only(constraints: Sequence[Constraint]) -> Constraint | None:
        """Return the one constraint, if there is any. Several are refused."""
        if len(constraints) > 1:
            raise RequestError("a reply can follow only one constraint", param=constraints[1].param)
        return constraints[0] if constraints else None


@dataclass(frozen=True)
class Tools:
    """The tools that a model may call, as OpenAI's objects. `only` allows just that one."""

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
        """Read OpenAI's `tools` and `tool_choice`. Return None if no tool may be called."""
        names = [_function_name(tool, "tools") for tool in definitions]
        if len(set(names)) < len(names):
            raise RequestError("two tools have the same name", param="tools")
        if choice not in ("auto", "none", "required"):
            only = _function_name(choice, "tool_choice")
            if only not in names:
                message = "tool_choice names a function that tools lacks"
                raise RequestError(message, param="tool_choice")
            return Tools(definitions, "required", parallel=False, only=only)
        if choice == "required" and not names:
            raise RequestError('tool_choice "required" needs tools', param="tool_choice")
        if choice == "none" or not names:
            return None
        return Tools(definitions, choice, parallel)

    @property
    def callable(self) -> list[Mapping[str, Any]]:
        """The functions that the model may call, listed or deferred."""
        functions = (tool["function"] for tool in (*self.definitions, *self.deferred))
        return [function for function in functions if self.only in (None, function["name"])]


def _function_name(tool: Any, param: str) -> str:
    """Return the name in a tool object, after checking the object's shape."""
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("parameters") or {}, dict):
        name = function.get("name")
        if isinstance(name, str) and re.fullmatch(TOOL_NAME, name):
            return name
    shape = '{"type": "function", "function": {"name": ...}}'
    raise RequestError(f"{param} needs objects such as {shape}, with a valid name", param=param)


@dataclass(frozen=True)
class Chat:
    """A conversation, with all else that decides its prompt."""

    messages: Sequence[Message]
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
    # The local time that the template sees, in ISO 8601. By default, the present.
    date: str | None = None


@dataclass(frozen=True)
class SourceFile:
    name: str
    text: str


Prompt: TypeAlias = str | Sequence[int] | Chat
PoolingTask: TypeAlias = Literal["score", "classify", "token_classify", "pool"]
Task: TypeAlias = Literal["generate", "embed", "rerank", "transcribe", "decide", PoolingTask]


@dataclass(frozen=True)
class Pooling:
    """The settings of a request for embeddings or, with a `query`, for the scores of documents.

    Each prompt gets one delta with a `vector`. That of a prompt that was cut ends with "length".
    """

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
    # For anything but embedding and reranking. Only a backend whose `tasks` have it gets one.
    task: PoolingTask | None = None
    # For the task "score": one query for all prompts, or one for each.
    queries: Sequence[str] = ()
    # With a `task`, False asks for logits in place of probabilities.
    uses_activation: bool = True

    @property
    def has_pairs(self) -> bool:
        return self.query is not None or bool(self.queries)


@dataclass(frozen=True)
class GenerationRequest:
    """What is asked of a backend. Who asks is in `sender`.

    Choice `c` of prompt `p` has the index `p * n + c`.
    """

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
    # A copy of `sender.tenant` for plugins, which `sent_by` makes.
    tenant: str = ""
    # Stands in for fresh randomness where `sampling.seed` is absent, so that a run can be repeated.
    fallback_seed: int | None = None
    # Whether the reply shows token ids, which a remote server does not give.
    needs_token_ids: bool = False
    # The text after the gap that the model is to fill; each prompt is the text before it.
    suffix: str = ""
    # Whether a `max_tokens` that does not fit is lowered even with `clamp_max_tokens` off.
    clamps_max_tokens: bool = False
    # Only a backend whose `tasks` say so gets such a request.
    pooling: Pooling | None = None
    # For each choice, its first tokens in an earlier run. A backend may take them as given, and
    # still gives their deltas.
    known_tokens: Sequence[Sequence[int]] = ()
    # Whether there is a gap even if `suffix` is empty, as at the end of a file.
    always_infills: bool = False
    # What the model may read before the file that has the gap.
    other_files: Sequence[SourceFile] = ()
    # Only a backend whose `tasks` have "transcribe" gets such a request.
    transcription: Transcription | None = None
    # For each chat's `date`.
    date: str | None = None
    # For each choice, texts that it will probably write. They only serve as its draft.
    expected_texts: Sequence[Sequence[str]] = ()
    # Only a backend whose `tasks` have "decide" gets such a request.
    decision: Decision | None = None
    sender: Sender = field(default_factory=Sender, compare=False, kw_only=True)

    @property
    def task(self) -> Task:
        if self.transcription:
            return "transcribe"
        if self.decision:
            return "decide"
        if self.pooling is None:
            return "generate"
        if self.pooling.task:
            return self.pooling.task
        return "embed" if self.pooling.query is None else "rerank"

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def cache_scope(self) -> bytes:
        """A digest of the client and the salt. Only requests with the same one share prefixes."""
        return sha256(repr((self.sender.client_id, self.cache_salt)).encode()).digest()

    def seed_of(self, prompt_index: int) -> int:
        """Return the seed for one of the prompts: the request's own, the fallback, or a new one."""
        if self.sampling.seed is not None:
            return self.sampling.seed
        if self.fallback_seed is not None:
            return self.fallback_seed + prompt_index
        return new_seed()

    @staticmethod
    def deciding(decision: Decision, messages: Sequence[Message] = ()) -> GenerationRequest:
        """Return the request for questions about a conversation, or else about their `state`."""
        if decision.state is not None:
            messages = [message_of(decision.state, decision.images)]
        return GenerationRequest([Chat(messages)], n=len(decision.questions), decision=decision)

    def sent_by(self, sender: Sender) -> GenerationRequest:
        return replace(self, sender=sender, tenant=sender.tenant)

    def resumed(
        self, prompt_ids: Sequence[int] | None, known_tokens: Sequence[Sequence[int]]
    ) -> GenerationRequest:
        """Return the request with the prompt's ids and the tokens of an earlier run."""
        first, *others = self.prompts
        if prompt_ids and isinstance(first, Chat):
            first = replace(first, pinned_ids=prompt_ids)
        return replace(self, prompts=[first, *others], known_tokens=known_tokens)


def new_seed() -> int:
    """Return a random seed that survives JSON in any language."""
    return secrets.randbits(52)


def as_on_receipts(
    requests: Sequence[GenerationRequest], receipts: Sequence[Receipt]
) -> list[GenerationRequest]:
    """Give requests what their first run settled, from one receipt or one for each choice."""
    *firsts, choices = accumulate((request.choices for request in requests), initial=0)
    if len(receipts) not in (1, choices):
        message = f"there are {len(receipts)} receipts for {choices} results"
        raise RequestError(message, param="receipt")
    of_requests = (receipts[min(first, len(receipts) - 1)] for first in firsts)
    return [
        replace(request, fallback_seed=receipt.seed or 0, date=receipt.date)
        for request, receipt in zip(requests, of_requests, strict=True)
    ]
