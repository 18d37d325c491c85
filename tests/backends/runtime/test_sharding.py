import numpy as np
import pytest

from backends.contract.errors import StartupError
from backends.models.decoder import tensors_needed
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.sharding import shard
from tests.support.local import load
from tests.support.models import write_random_model


def opened(folder, **options):
    source = open_source(LocalOptions(str(folder), skip_tokenizer_init=True, **options))
    return source.decoder_config(), source.open_weights()


def test_quantised_shares_are_whole_blocks_and_rejoin(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 160}
    write_random_model(tmp_path, "llama", **sizes)
    config, whole = opened(tmp_path, quantization="q4_0")
    shares = [shard(config, whole, rank, 2) for rank in range(2)]
    assert [own.mlp_width for own, _ in shares] == [64, 96]
    assert all(tensors_needed(*share) for share in shares)
    for name, axis in (("self_attn.k", 0), ("self_attn.o", 1), ("mlp.up", 0), ("mlp.down", 1)):
        name = f"model.layers.1.{name}_proj.weight"
        parts = [checkpoint[name].floats() for _, checkpoint in shares]
        np.testing.assert_array_equal(np.concatenate(parts, axis), whole[name].floats())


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
        shard(*opened(tmp_path, quantization="q8_0"), 0, 2)


@pytest.mark.parametrize("size", [3, 4])
def test_a_size_that_does_not_divide_the_heads_is_refused(tiny, size):
    with pytest.raises(StartupError, match="6 attention heads and 2 KV heads; choose from 1, 2"):
        load(tiny, device="cpu", tensor_parallel_size=size)
