"""A resolved request and its tokens so far. A twin and a restarted server both go on from one."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from backends.contract.errors import BadGatewayError
from backends.contract.output import Delta
from backends.contract.receipt import present_date
from backends.contract.request import Chat, GenerationRequest, new_seed


class CannotContinueError(BadGatewayError):
    """Going on would join the halves of two different replies."""


def generated_ids(delta: Delta) -> list[int]:
    """Return the ids of a delta's tokens, as far as its backend has told them."""
    return [token.id for token in delta.tokens if token.id >= 0]


@dataclass(frozen=True)
class Resolution:
    """What decides a reply besides the request's own fields. Its first run settles these."""

    # Both are for a request that has none. Another replica may be in another time zone.
    seed: int = field(default_factory=new_seed)
    date: str = field(default_factory=present_date)
    # Of the backend, and so of its weights, template and defaults. None unless that is exact.
    identity: str | None = None
    # A chat's, since a template may show the date.
    prompt_ids: Sequence[int] | None = None
    # A URL may give another image the next time.
    media_digest: str | None = None
    # Free memory may make it shorter at another backend with the same identity.
    context_length: int | None = None


class Transcript:
    """The tokens of one reply, across all backends' runs of it.

    Each run gives all deltas from a choice's first, and must agree with the runs before it.
    """

    def __init__(
        self,
        resolution: Resolution,
        on_tokens: Callable[[int, Sequence[int]], None] | None = None,
    ) -> None:
        """`on_tokens` is called with a choice and its tokens that no earlier run has given."""
        self.resolution = resolution
        self._on_tokens = on_tokens
        self._tokens: defaultdict[int, array[int]] = defaultdict(partial(array, "i"))
        self._is_chat = False
        # Of the present run.
        self._context_length: int | None = None
        # By choice: the deltas that have been passed on, and what the present run has given.
        self._passed_on: Counter[int] = Counter()
        self._deltas_given: Counter[int] = Counter()
        self._tokens_given: Counter[int] = Counter()

    @property
    def deltas(self) -> int:
        """The number of deltas that have been passed on."""
        return self._passed_on.total()

    def restore(self, choice: int, token: int) -> None:
        """Add a token that was stored. Its delta has yet to be passed on."""
        self._tokens[choice].append(token)

    def resolved(self, request: GenerationRequest) -> GenerationRequest:
        """Return the request for the next run, with all that is settled."""
        self._is_chat = isinstance(request.prompts[0], Chat)
        if request.fallback_seed is None:
            request = replace(request, fallback_seed=self.resolution.seed)
        if request.date is None:
            request = replace(request, date=self.resolution.date)
        if not (self._tokens or self.resolution.prompt_ids):
            return request
        known = [self._tokens[choice].tolist() for choice in range(request.choices)]
        # A router before this one may know more than has come again so far.
        for choice, tokens in enumerate(request.known_tokens):
            known[choice] = max(known[choice], list(tokens), key=len)
        return request.resumed(self.resolution.prompt_ids, known)

    def begin_run(self, identity: str | None, context_length: int | None) -> None:
        self._context_length = context_length
        if self.resolution.context_length is None:
            self.resolution = replace(self.resolution, context_length=context_length)
        if identity != self.resolution.identity:
            self.resolution = replace(self.resolution, identity=identity)
        self._deltas_given.clear()
        self._tokens_given.clear()

    def has_same_media(self, delta: Delta) -> bool:
        """Return whether a delta comes of the same images and videos as the first run."""
        settled = self.resolution.media_digest
        # Only a choice's first delta, which has the prompt's ids, tells.
        if not settled or not delta.prompt_ids:
            return True
        return delta.media_digest == settled

    def add(self, delta: Delta) -> bool:
        """Check and record a delta. Return whether it is new, and so is to be passed on."""
        self._note_prompt(delta)
        self._check_not_cut_short(delta)
        choice = delta.index
        ids = generated_ids(delta)
        start = self._tokens_given[choice]
        self._tokens_given[choice] += len(ids)
        self._deltas_given[choice] += 1
        is_new = self._deltas_given[choice] > self._passed_on[choice]
        known = self._tokens[choice][start : start + len(ids)].tolist()
        fresh = ids[len(known) :]
        if ids[: len(known)] != known or (fresh and not is_new):
            raise CannotContinueError("the model now answers differently")
        self._tokens[choice].extend(fresh)
        if fresh and self._on_tokens:
            self._on_tokens(choice, fresh)
        if is_new:
            self._passed_on[choice] += 1
        return is_new

    def _check_not_cut_short(self, delta: Delta) -> None:
        """Raise if the reply ends only because this run has a shorter context than the first."""
        first = self.resolution.context_length
        present = self._context_length
        if delta.finish_reason != "length" or not (delta.usage and first and present):
            return
        length = delta.usage.prompt_tokens + delta.usage.completion_tokens
        if present <= length < first:
            raise CannotContinueError(f"the context length is now {present}, not {first}")

    def _note_prompt(self, delta: Delta) -> None:
        if not self.has_same_media(delta):
            raise CannotContinueError("its images or videos are no longer the same")
        if self._is_chat and delta.prompt_ids and not self.resolution.prompt_ids:
            self.resolution = replace(
                self.resolution, prompt_ids=list(delta.prompt_ids), media_digest=delta.media_digest
            )
