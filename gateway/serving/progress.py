"""What a reply has come to, so that another backend can go on with it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from backends.contract.errors import BadGatewayError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest


def generated_ids(delta: Delta) -> list[int]:
    """An upstream may give none, and gives none for an echo."""
    return [token.id for token in delta.tokens if token.id >= 0]


class Progress:
    """A backend that takes over gives all deltas again, from each choice's first."""

    def __init__(self, request: GenerationRequest) -> None:
        self._request = request
        self._prompt_ids: Sequence[int] = ()
        self._tokens = [array("i") for _ in range(request.choices)]
        self._passed_on = [0] * request.choices
        self.restart()

    @property
    def deltas(self) -> int:
        return sum(self._passed_on)

    def restart(self) -> None:
        # What the present backend has given of each choice.
        self._deltas_given, self._tokens_given = ([0] * len(self._tokens) for _ in range(2))

    def remaining(self) -> GenerationRequest:
        known = [tokens.tolist() for tokens in self._tokens]
        # A stream that is resumed after a crash may know more than has come again so far.
        for index, tokens in enumerate(self._request.known_tokens):
            known[index] = max(known[index], list(tokens), key=len)
        return self._request.resumed(self._prompt_ids, known)

    def is_new(self, delta: Delta) -> bool:
        index, ids = delta.index, generated_ids(delta)
        self._deltas_given[index] += 1
        self._tokens_given[index] += len(ids)
        if self._deltas_given[index] <= self._passed_on[index]:
            end = self._tokens_given[index]
            if self._tokens[index][end - len(ids) : end].tolist() != ids:
                raise BadGatewayError("the backend that took over answers differently")
            return False
        self._prompt_ids = self._prompt_ids or delta.prompt_ids
        self._passed_on[index] += 1
        self._tokens[index].extend(ids)
        return True
