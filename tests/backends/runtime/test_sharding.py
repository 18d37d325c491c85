import numpy as np
import pytest

from backends.contract.errors import StartupError
from backends.models.ops import Gate, Linear
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.sharding import shard
from tests.support.local import load
from tests.support.models import write_random_model


def opened(folder, **options):
    source = open_source(LocalOptions(str(folder), skip_tokenizer_init=True, **options))
    return source.decoder


def test_quantised_shares_are_whole_blocks_and_rejoin(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 160}
    write_random_model(tmp_path, "llama", **sizes)
    whole = opened(tmp_path, quantization="q4_0")
    shares = [shard(whole, rank, 2) for rank in range(2)]
    assert [own.ops_of_type(Gate)[0].width for own in shares] == [64, 96]
    # The second rank has no head.
    products = list(zip(*(each.ops_of_type(Linear) for each in (whole, *shares)), strict=False))
    assert len(products) == 2 * 7
    for op, *parts in products:
        values = [part.matrix.stack[0].floats() for part in parts]
        joined = np.concatenate(values, 0 if op.matrix.outputs_by else 1)
        np.testing.assert_array_equal(joined, op.matrix.stack[0].floats())


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"hidden_size": 96, "intermediate_size": 64}, "splits the weights' blocks of 32"),
        ({"hidden_size": 192, "intermediate_size": 32}, "only 1 blocks of 32"),
    ],
)
def test_a_size_that_would_split_a_block_is_refused(tmp_path, sizes, cause):
    write_random_model(tmp_path, "llama", **sizes)
    with pytest.raises(StartupError, match=cause):
        shard(opened(tmp_path, quantization="q8_0"), 0, 2)


@pytest.mark.parametrize("size", [3, 4])
def test_a_size_that_does_not_divide_the_heads_is_refused(tiny, size):
    with pytest.raises(StartupError, match="6 attention heads and 2 KV heads; choose from 1, 2"):
        load(tiny, device="cpu", tensor_parallel_size=size)
