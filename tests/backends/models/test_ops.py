"""What has no meaning is refused where it is written, and fusing finds the usual pattern."""

import pytest

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.matrix import Matrix
from backends.models.source import open_folder
from backends.runtime.fusion import fuse
from backends.runtime.group import Group
from tests.support.chains import HEAD_DIM, Chain


def test_ops_without_a_meaning_are_refused():
    [rows] = Chain(0).made
    [table] = rows.table.stack
    wide, selected = ops.Linear(rows, Matrix((table,))), ops.Select(rows)
    copies = ops.Dispatch(rows, wide, 2, False)
    for write, cause in [
        (lambda: rows + wide, "one shape"),
        (lambda: rows + copies, "one shape"),
        (lambda: ops.Gate(rows, selected), "one shape"),
        (lambda: ops.Linear(wide, Matrix((table,))), "as wide as"),
        (lambda: ops.Linear(rows, Matrix((table, table))), "among its 2 experts"),
        (lambda: ops.Linear(copies, Matrix((table, table))), "among its 2 experts"),
        (lambda: ops.Attention(copies, copies, copies, HEAD_DIM, 1, None), "each token"),
        (lambda: ops.Attention(rows, rows, rows, 10, 1, None), "whole heads"),
        (lambda: ops.Combine(rows, copies), "rows of its dispatch"),
        (lambda: ops.SumOverRanks(selected), "every rank"),
        (lambda: Decoder(wide, 8), "Select"),
    ]:
        with pytest.raises(ValueError, match=cause):
            write()


@pytest.mark.parametrize(
    ("group", "addends", "sums"), [(Group(0, 1), 4, 0), (Group(0, 2), 4, 4), (Group(1, 2), 0, 4)]
)
def test_a_residual_costs_no_op_of_its_own(tiny, group, addends, sums):
    decoder = fuse(open_folder(tiny, trust_remote_code=False, with_tokenizer=False).decoder, group)
    assert not decoder.each(ops.Add)
    assert sum(op.addend is not None for op in decoder.each(ops.Linear)) == addends
    assert len(decoder.each(ops.SumOverRanks)) == sums


def test_a_very_deep_model_needs_no_recursion():
    decoder = Chain(0).decoder(["linear", "add"] * 1500)
    assert len(fuse(decoder, Group()).ops) > 1500
