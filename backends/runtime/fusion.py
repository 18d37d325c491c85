"""Folds additions into the products before them. The meaning of the graph stays."""

from __future__ import annotations

from backends.models.decoder import Decoder, ancestry
from backends.models.ops import Add, Combine, Linear, Op, SumOverRanks
from backends.runtime.group import Group


def fuse(decoder: Decoder, group: Group) -> Decoder:
    alone = group.size == 1
    return _fold_additions(_drop_sums(decoder) if alone else _add_before_sums(decoder, group.rank))


def _drop_sums(decoder: Decoder) -> Decoder:
    return decoder.rewritten(
        lambda op, inputs: inputs["source"] if isinstance(op, SumOverRanks) else op.on(inputs)
    )


def _add_before_sums(decoder: Decoder, rank: int) -> Decoder:
    """In `rows + sum(parts)`, the first rank adds the rows to its part."""

    def change(op: Op, inputs: dict[str, Op]) -> Op:
        if not (isinstance(op, Add) and decoder.uses[op.right] == 1):
            return op.on(inputs)
        rows, total = inputs["left"], inputs["right"]
        # The other ranks must still compute the rows, or they would miss the sums behind them.
        if isinstance(total, SumOverRanks) and op.left in ancestry(op.right, op.left.serial):
            return SumOverRanks(total.source if rank else rows + total.source)
        return op.on(inputs)

    return decoder.rewritten(change)


def _fold_additions(decoder: Decoder) -> Decoder:
    def change(op: Op, inputs: dict[str, Op]) -> Op:
        for side, other in (("right", "left"), ("left", "right")) if isinstance(op, Add) else ():
            product, used_once = inputs[side], decoder.uses[op.inputs[side]] == 1
            if isinstance(product, Linear | Combine) and product.addend is None and used_once:
                return product.on({"addend": inputs[other]})
        return op.on(inputs)

    return decoder.rewritten(change)
