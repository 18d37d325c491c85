"""A language model as a graph of ops, from tokens to logits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from backends.models.matrix import Matrix
from backends.models.ops import Attention, Dispatch, Op, Select
from backends.weights.tensors import StoredTensor

AnyOp = TypeVar("AnyOp", bound=Op)


class Decoder:
    def __init__(self, logits: Op, context_length: int) -> None:
        if len(logits.rows) != 1 or not isinstance(selection := logits.rows[0], Select):
            raise ValueError("logits have one row for each row of a Select")
        self.logits, self.selection, self.context_length = logits, selection, context_length
        self.ops = ancestry(logits)
        self.uses = Counter([logits, *(each for op in self.ops for each in op.inputs.values())])

    @property
    def vocabulary(self) -> int:
        return self.logits.width

    @property
    def needs_whole_prompts(self) -> bool:
        sees_ahead = not all(op.causal for op in self.each(Attention))
        return sees_ahead or self.selection.pooling in ("first", "mean")

    @property
    def tensors(self) -> list[StoredTensor]:
        """Each one once, even if several ops read it."""
        return list({id(tensor): tensor for op in self.ops for tensor in op.tensors}.values())

    @property
    def matrices(self) -> list[Matrix]:
        """Each one once, in an order that depends on the model alone."""
        settings = (value for op in self.ops for value in vars(op).values())
        return list(dict.fromkeys(value for value in settings if isinstance(value, Matrix)))

    def each(self, kind: type[AnyOp]) -> list[AnyOp]:
        return [op for op in self.ops if isinstance(op, kind)]

    def may_overwrite(self, op: Op) -> bool:
        """Whether the op that reads this result is alone in needing its memory."""
        return self.uses[op] == 1 and not isinstance(op, Dispatch | Select)

    def rewritten(self, change: Callable[[Op, dict[str, Op]], Op]) -> Decoder:
        """`change` gets each op in turn, with what now stands for each of its inputs, and
        returns what is to stand for the op."""
        new: dict[Op, Op] = {}
        for op in self.ops:
            new[op] = change(op, {name: new[each] for name, each in op.inputs.items()})
        return Decoder(new[self.logits], self.context_length)


def ancestry(result: Op, since: int = 0) -> list[Op]:
    """An op and all that it is computed from, in order, back to the serial number `since`."""
    found, unvisited = {result}, [result]
    while unvisited:
        inputs = {each for each in unvisited.pop().inputs.values() if each.serial >= since}
        unvisited += inputs - found
        found |= inputs
    return sorted(found, key=lambda op: op.serial)
