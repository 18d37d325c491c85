"""The contract between the gateway and a kind of backend."""

from __future__ import annotations

import abc
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

from backends.contract.description import ModelDescription
from backends.contract.memory import MemoryPlan
from backends.contract.output import Delta
from backends.contract.request import Chat, GenerationRequest, Task
from backends.contract.sender import Sender
from scheduler.stats import Stats


class PromptTemplate(Protocol):
    """A chat template together with its tokenizer, as the tokenizer routes use it."""

    def encode(
        self, prompt: str | Chat, most_tokens: int, *, add_special_tokens: bool
    ) -> list[int] | None:
        """Return the prompt's token ids, or None if it plainly has more than `most_tokens`."""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of token ids. One outside the vocabulary raises `RequestError`."""

    def token_names(self, ids: Sequence[int]) -> list[str]: ...

    def token_bytes(self, ids: Sequence[int]) -> list[bytes]: ...

    def prompt_text(self, chat: Chat) -> str: ...

    def describe(self) -> dict[str, Any]:
        """Return the tokenizer's class, its special tokens and the template's text."""


@runtime_checkable
class ReportsWork(Protocol):
    """An iterator of deltas that knows the work done so far. For others, it is estimated."""

    def tokens_worked(self) -> int:
        """Return the prompt and generated tokens so far, read or not. Must not block."""


@runtime_checkable
class ReportsInfo(Protocol):
    """A backend, or an iterator of deltas whose maker may differ from the backend's present one."""

    def info(self) -> BackendInfo: ...


@dataclass(frozen=True)
class NoOptions:
    """The options of a backend that has none."""


@dataclass(frozen=True)
class BackendInfo:
    """What a loaded backend says about itself."""

    description: str = ""
    context_length: int | None = None
    # Names the arithmetic: the device, and the formats of weights, activations and cache.
    fingerprint: str | None = None
    exact: bool = False
    # Why the CPU is standing in for a GPU, if it is.
    fallback_reason: str | None = None
    # Resolved settings, as JSON values.
    details: Mapping[str, Any] = field(default_factory=dict)
    tasks: tuple[Task, ...] = ("generate",)
    weights_digest: str | None = None
    # The values that apply where a request sets none, as far as they are known.
    default_sampling: Mapping[str, float] = field(default_factory=dict)
    # Covers all that decides a reply's bits. Where it is `exact`, equal ones give equal bits.
    identity: str | None = None
    # The digests that the identity is made of, by the name of the part.
    identity_parts: Mapping[str, str] = field(default_factory=dict)
    # The reply fields `weight_version` and `adapter_version`, as far as the model has them.
    versions: Mapping[str, str] = field(default_factory=dict)

    @property
    def exact_identity(self) -> str | None:
        """The identity, if another backend that has it could go on with this one's replies."""
        if not (self.exact and self.fingerprint):
            return None
        if self.identity:
            return self.identity
        # A kind from another package may name only its arithmetic and its weights.
        if self.weights_digest:
            return f"{self.fingerprint}@{self.weights_digest}"
        return self.fingerprint


class Backend(abc.ABC):
    """Serves requests for one model.

    Packages add a kind by naming a subclass in the `tidemill.backends` entry point group.
    """

    # A dataclass of the kind's config keys. If it has a field `model`, that is filled in too.
    Options: ClassVar[type[Any]] = NoOptions

    def __init__(self, options: Any) -> None:
        """Keep the options. Slow work belongs in `load`."""
        self.options = options

    def fetch(self) -> None:  # noqa: B027
        """Download any files that `load` will need.

        It runs on a thread when the config is read, so that no request starts a download, and a
        lazy backend's `StartupError` is known early."""

    def plan(self, predecessors: Collection[Self] = ()) -> MemoryPlan:
        """List what `load` will take of memory, so that other models can make way first.

        `predecessors` are the loaded backends of this kind that a reload replaces, and may be
        closed at any time. It runs on a thread. Either `load` or `drop_plan` follows,
        unless it raises."""
        return MemoryPlan()

    def drop_plan(self) -> None:  # noqa: B027
        """Free what `plan` took, on a thread."""

    def adopt(self, predecessor: Self) -> bool:
        """Get ready by sharing what a backend with other settings has loaded, if that suits.

        A reload calls it on a thread. After True there is no `plan` or `load`, and either backend
        may be closed first."""
        return False

    def load(self) -> None:  # noqa: B027
        """Get ready, on a thread of its own. Raise `StartupError` to name a cause."""

    async def close(self) -> None:  # noqa: B027
        """Free what `load` took."""

    @abc.abstractmethod
    def generate(
        self, request: GenerationRequest
    ) -> AbstractAsyncContextManager[AsyncIterator[Delta]]:
        """Return a context manager that gives the request's deltas.

        Entering validates and admits the request, or raises `RequestError`. The deltas end
        when every choice has finished. Leaving aborts whatever still runs."""

    def info(self) -> BackendInfo:
        return BackendInfo()

    def describe(self) -> ModelDescription | None:
        """Describe the model, loaded or not, if that can be done. It runs on a thread."""
        return None

    def problem(self) -> str | None:
        """Return why a loaded backend cannot serve now, if so. Must not block."""
        return None

    def files_changed(self) -> bool:
        """Return whether `load` would now read other files than it did. It runs on a thread."""
        return False

    def check_room(self) -> None:  # noqa: B027
        """Raise `OverloadedError` if `generate` would now refuse any request. Must not block."""

    def stats(self) -> Stats | None:
        """Return the scheduler's counts, if the backend has them. Must not block."""
        return None

    def template(self) -> PromptTemplate | None:
        """Return the chat template with its tokenizer, if the backend has them in this process."""
        return None

    async def with_files_read(self, chat: Chat, sender: Sender) -> Chat:
        """Return a chat with what `generate` would make of its files, for use with `template`."""
        return chat
