"""What has no meaning is refused where it is written, and fusing finds the usual pattern."""

import pytest
from safetensors.torch import load_file

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.encoder import Encoder
from backends.models.graph import Graph, Tokens
from backends.models.matrix import Matrix
from backends.models.source import open_folder
from backends.runtime.fusion import fuse
from backends.runtime.group import Group
from tests.support.chains import HEAD_DIM, Chain


def test_ops_without_a_meaning_are_refused():
    [rows] = Chain(0).made
    [table] = rows.table.stack
    wide, selected = ops.Linear(rows, Matrix("other", (table,))), ops.Select(rows)
    floats = ops.Input("rows", rows.width)
    copies = ops.ExpertDispatch(rows, wide, 2, False)
    for write, cause in [
        (lambda: rows + wide, "one shape"),
        (lambda: rows + copies, "one shape"),
        (lambda: ops.Gate(rows, selected), "one shape"),
        (lambda: ops.Linear(wide, Matrix("other", (table,))), "as wide as"),
        (lambda: ops.Linear(rows, Matrix("other", (table, table))), "among its 2 experts"),
        (lambda: ops.Linear(copies, Matrix("other", (table, table))), "among its 2 experts"),
        (lambda: ops.Attention(copies, copies, copies, HEAD_DIM, 1, None), "each token"),
        (lambda: ops.Attention(rows, rows, rows, 10, 1, None), "whole heads"),
        (lambda: ops.Combine(rows, copies), "rows of its dispatch"),
        (lambda: ops.SumOverRanks(selected), "every rank"),
        (lambda: Decoder(wide, 8), "Select"),
        (lambda: ops.FullAttention(rows, rows, wide, HEAD_DIM, 1), "one width"),
        (lambda: ops.FullAttention(rows, rows, rows, HEAD_DIM, 1, rows), "angles"),
        (lambda: ops.MergeRows(copies, 2), "dispatched"),
        (lambda: Decoder(ops.Select(floats), 8), "inputs are tokens"),
        (lambda: Decoder(ops.Select(ops.FullAttention(rows, rows, rows, 2, 1)), 8), "would mix"),
        (lambda: Encoder({"out": rows}), "inputs are float rows"),
        (lambda: Encoder({"out": ops.Attention(floats, floats, floats, 2, 1, None)}), "decoder"),
        (lambda: Encoder({"out": floats + ops.Input("rows", rows.width)}), "two inputs"),
        (lambda: Graph({"a": wide, "b": ops.Linear(rows, Matrix("other", (table,)))}), "two mat"),
    ]:
        with pytest.raises(ValueError, match=cause):
            write()


@pytest.mark.parametrize(
    ("group", "addends", "sums"), [(Group(0, 1), 4, 0), (Group(0, 2), 4, 4), (Group(1, 2), 0, 4)]
)
def test_a_residual_costs_no_op_of_its_own(tiny, group, addends, sums):
    decoder = fuse(open_folder(tiny, trust_remote_code=False, with_tokenizer=False).decoder, group)
    assert not decoder.ops_of_type(ops.Add)
    assert sum(op.addend is not None for op in decoder.ops_of_type(ops.Linear)) == addends
    assert len(decoder.ops_of_type(ops.SumOverRanks)) == sums


def test_a_decoder_names_its_inputs_outputs_and_matrices(tiny):
    decoder = open_folder(tiny, trust_remote_code=False, with_tokenizer=False).decoder
    assert decoder.inputs == {"token": Tokens()}
    assert list(decoder.outputs) == ["hidden", "logits"]
    stored = load_file(tiny / "model.safetensors")
    matrices = {
        name.removesuffix(".weight") for name, tensor in stored.items() if tensor.dim() == 2
    }
    assert decoder.matrices.keys() == matrices
    assert fuse(decoder, Group()).matrices == decoder.matrices


def test_a_very_deep_model_needs_no_recursion():
    decoder = Chain(0).decoder(["linear", "add"] * 1500)
    assert len(fuse(decoder, Group()).ops) > 1500
