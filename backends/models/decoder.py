"""A language model as a graph of ops, from tokens to logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Self

from backends.models.graph import FloatRows, Graph
from backends.models.ops import Attention, FullAttention, LookUp, MergeRows, Op, Select


class Decoder(Graph):
    """A graph that runs in the scheduler's steps, on the tokens of many sequences at once.

    Its output `hidden` has a row for each token, after the final norm. The other output has a row
    for each row that its `Select` picks, and is `logits`, or `pooled` for a model that embeds or
    reranks.
    """

    _FLOAT_INPUTS: ClassVar[set[str]] = set()

    def __init__(self, result: Op, context_length: int) -> None:
        if len(result.row_origin) != 1 or not isinstance(result.row_origin[0], Select):
            raise ValueError("a decoder's result has one row for each row of a Select")
        self.selection = result.row_origin[0]
        self.result = result
        self.context_length = context_length
        self._result_name = "pooled" if self.selection.pooling else "logits"
        super().__init__({"hidden": self.selection.source, self._result_name: result})
        float_inputs = {name for name, kind in self.inputs.items() if isinstance(kind, FloatRows)}
        if float_inputs != self._FLOAT_INPUTS:
            raise ValueError(f"a decoder's inputs are tokens, not the rows {sorted(float_inputs)}")
        for op in self.ops:
            if isinstance(op, FullAttention | MergeRows):
                raise ValueError(f"{type(op).__name__} would mix the sequences of a step")
            if isinstance(op, LookUp):
                raise ValueError("a decoder looks rows up with Embed")

    @property
    def vocabulary(self) -> int:
        """The width of the result: of the logits, or of a pooled vector."""
        return self.result.width

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether a prompt must be computed in one step."""
        sees_ahead = not all(op.causal for op in self.ops_of_type(Attention))
        return sees_ahead or any(mode != "last" for mode in self.selection.pooling)

    def _with_outputs(self, outputs: Mapping[str, Op]) -> Self:
        return type(self)(outputs[self._result_name], self.context_length)


class DraftHead(Decoder):
    """Guesses another decoder's tokens. Beside a token, it takes the `hidden` row before it."""

    INPUT = "earlier_hidden"
    _FLOAT_INPUTS: ClassVar[set[str]] = {INPUT}
