"""How a CPU rounds 16-bit weights and the KV cache."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from backends.contract.errors import StartupError
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from tests.support.local import all_logprobs, load, run
from tests.support.models import random_ids, reference_logprobs, write_random_model

IDS = random_ids(60)


def logprobs_of(folder, ids=IDS, **options):
    with load(folder, **options) as model:
        return all_logprobs(model, ids)


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_16_bit_weights_are_close_to_float32_in_half_the_memory(tmp_path, stored):
    write_random_model(tmp_path, "qwen2", dtype=stored)
    with load(tmp_path) as narrow, load(tmp_path, dtype="float32") as wide:
        errors = np.abs(all_logprobs(narrow, IDS) - all_logprobs(wide, IDS))
        assert wide.info.fingerprint != narrow.info.fingerprint
        assert wide.info.details["weight_bytes"] > 1.9 * narrow.info.details["weight_bytes"]
    assert 0 < errors.mean() < 5e-4
    assert errors.max() < 5e-3


@pytest.mark.parametrize("power", [-48, 40])
def test_16_bit_weights_keep_their_precision_at_any_size(tmp_path, power):
    write_random_model(tmp_path, "qwen2")
    expected = logprobs_of(tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    for name, weight in weights.items():
        # The second brings the products back to their usual size.
        weight *= 2.0 ** (power * (("up_proj" in name) - ("down_proj" in name)))
    save_file(weights, file)
    np.testing.assert_array_equal(logprobs_of(tmp_path), expected)


@pytest.mark.parametrize("head_dim", [12, 128])
def test_the_largest_attention_sums_do_not_overflow(tmp_path, head_dim):
    """All keys are one vector, as are the queries and the values, and every weight is equal."""
    reference = write_random_model(
        tmp_path, "smollm3", head_dim=head_dim, no_rope_layers=[0, 0], pad_token_id=None
    )
    weights = load_file(file := tmp_path / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weight[:] = weight[0].clone()
    save_file(weights, file)
    reference.load_state_dict(weights, strict=False)
    ids = [7] * 300
    np.testing.assert_allclose(
        logprobs_of(tmp_path, ids), reference_logprobs(reference, ids), atol=0.01
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"head_dim": 32}), ("mistral", {"head_dim": 80, "sliding_window": 530})],
)
def test_an_int8_cache_is_close_over_several_chunks(tmp_path, family, settings):
    reference = write_random_model(tmp_path, family, max_position_embeddings=2048, **settings)
    ids = random_ids(1100)
    got = logprobs_of(tmp_path, ids, kv_cache_dtype="int8")
    errors = np.abs(got - reference_logprobs(reference, ids))
    # Eight bits miss by 0.6% of a typical value, in keys and in values: under 1% in all.
    assert errors.mean() < 0.01
    assert errors.mean(axis=1).max() < 0.03


@pytest.mark.slow
def test_an_int8_cache_on_real_weights(smol):
    text = "The tide fills the pond twice a day, and the miller lets it out to turn his wheel. "
    ids = AutoTokenizer.from_pretrained(smol).encode(text)
    errors = logprobs_of(smol, ids, kv_cache_dtype="int8") - logprobs_of(smol, ids)
    assert 0 < np.abs(errors[range(len(ids) - 1), ids[1:]]).mean() < 0.05


def test_an_int8_cache_has_its_own_fingerprint_and_holds_more(tmp_path):
    write_random_model(tmp_path, "llama", head_dim=32, num_hidden_layers=8)
    infos = []
    for options in ({}, {"kv_cache_dtype": "INT8"}, {"dtype": "BFloat16"}):
        with load(tmp_path, kv_cache_memory="2MiB", **options) as model:
            infos.append(model.info)
    assert infos[0].fingerprint == infos[2].fingerprint != infos[1].fingerprint
    assert [info.details["kv_cache_dtype"] for info in infos] == ["int16", "int8", "int16"]
    assert [info.details["activation_bits"] for info in infos] == [16, 16, 16]
    assert infos[1].details["kv_tokens"] > 1.7 * infos[0].details["kv_tokens"]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("cpu", {"dtype": "bfloat16"}, "is for BF16 weights, and this model's are F16"),
        ("cpu", {"kv_cache_dtype": "int8"}, "a multiple of 16, and the model's is 12"),
        ("cpu", {"kv_cache_dtype": "fp8"}, "kv_cache_dtype.*int8"),
        ("transformers", {"kv_cache_dtype": "int8"}, "has no .*kv_cache_dtype"),
    ],
)
def test_what_cannot_apply_is_refused(tmp_path, kind, options, message):
    write_random_model(tmp_path, "llama", dtype="float16")
    with pytest.raises(StartupError, match=message):
        load(tmp_path, kind, **options)


@pytest.mark.parametrize("cache", ["auto", "int8"])
@pytest.mark.parametrize("window", [None, 1100])
def test_long_prompts_have_the_same_bits_in_bundles_of_tiles_and_alone(tmp_path, cache, window):
    sizes = {"head_dim": 80, "max_position_embeddings": 4096, "sliding_window": window}
    write_random_model(tmp_path, "mistral", **sizes)
    request = GenerationRequest([random_ids(2300)], SamplingParams(max_tokens=1), prompt_logprobs=1)
    scores = []
    for rows in (509, 2):
        with load(tmp_path, kv_cache_dtype=cache, max_num_batched_tokens=rows) as model:
            scores.append(run(model, request)[0].prompt.tokens)
    assert scores[0] == scores[1]
