"""`dtype = "bfloat16"` and `kv_cache_dtype = "int8"` on a CPU."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from backends.contract.errors import StartupError
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.cpu import precision
from backends.cpu.kernels.isa import supported_isas
from tests.support.local import all_logprobs, load, run
from tests.support.models import random_ids, reference_logprobs, write_random_model

needs_the_instruction = pytest.mark.skipif(
    not precision.is_instruction_faster(supported_isas()[0]),
    reason="this processor multiplies bfloat16 in the plain form only",
)
IDS = random_ids(60)


def logprobs_of(folder, ids=IDS, **options):
    with load(folder, **options) as model:
        return all_logprobs(model, ids)


def test_bfloat16_rounds_the_inputs_of_each_matrix(tmp_path):
    reference = write_random_model(tmp_path, "qwen2", num_hidden_layers=1)
    plain = reference_logprobs(reference, IDS)
    for module in reference.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, given: given[0].bfloat16().float())
    got, rounded = logprobs_of(tmp_path, dtype="bfloat16"), reference_logprobs(reference, IDS)
    # The median, because a value close to a tie may round either way.
    assert np.median(np.abs(got - rounded)) < 1e-4 < np.median(np.abs(got - plain))
    assert np.abs(got - plain).max() < 0.1


@needs_the_instruction
@pytest.mark.parametrize("power", [0, -48, -120])
def test_the_instruction_and_the_plain_form_agree_on_tiny_numbers_too(tmp_path, monkeypatch, power):
    write_random_model(tmp_path, "qwen2")
    weights = load_file(file := tmp_path / "model.safetensors")
    for name, weight in weights.items():
        # The second brings the tiny products back to where they show.
        weight *= 2.0 ** (power * (("up_proj" in name) - ("down_proj" in name)))
    save_file(weights, file)
    assert precision.instruction_agrees(supported_isas()[0])
    expected = logprobs_of(tmp_path, dtype="bfloat16")
    monkeypatch.setattr(precision, "instruction_agrees", lambda _: False)
    np.testing.assert_array_equal(logprobs_of(tmp_path, dtype="bfloat16"), expected)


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


def test_each_has_its_own_fingerprint_and_int8_holds_more(tmp_path):
    write_random_model(tmp_path, "llama", head_dim=32, num_hidden_layers=8)
    infos = []
    for options in ({}, {"kv_cache_dtype": "INT8"}, {"dtype": "BFloat16"}):
        with load(tmp_path, kv_cache_memory="2MiB", **options) as model:
            infos.append(model.info)
    assert len({info.fingerprint for info in infos}) == 3
    assert [info.details["kv_cache_dtype"] for info in infos] == ["f16", "int8", "f16"]
    assert [info.details["activation_bits"] for info in infos] == [32, 32, 16]
    assert infos[1].details["kv_tokens"] > 1.7 * infos[0].details["kv_tokens"]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("cpu", {"dtype": "bfloat16"}, "is for BF16 weights, and this model's are F16"),
        ("cpu", {"kv_cache_dtype": "int8"}, "a multiple of 16, and this model's is 12"),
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
