"""AWQ, GPTQ and compressed-tensors checkpoints, packed as the programs of those names pack them."""

import numpy as np
import pytest
import torch

from backends.contract.errors import StartupError
from backends.local.description import describe_files
from backends.runtime.files import find_files
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from tests.support.local import all_logprobs, load
from tests.support.models import random_ids, reference_logprobs, rewrite, write_random_model

IDS = random_ids(60)
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
GROUP = 64


def words(codes, bits, order=None):
    """Pack each row, low bits first."""
    in_words = codes.reshape(len(codes), -1, 32 // bits)
    in_words = in_words[..., order] if order else in_words
    packed = (in_words.astype(np.uint32) << np.arange(0, 32, bits, np.uint32)).sum(-1, np.uint32)
    return torch.from_numpy(packed.view(np.int32))


def awq(codes, zeros, scales, groups, bits):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    packed = {"qweight": words(codes.T, bits, order), "qzeros": words(zeros.T, bits, order)}
    return packed | {"scales": scales.T}


def gptq(codes, zeros, scales, groups, bits, less=1):
    packed = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - less, bits)}
    return packed | {"scales": scales.T, "g_idx": groups}


def gptq_v2(*parts):
    return gptq(*parts, less=0)


def compressed(codes, zeros, scales, groups, bits):
    packed = {"weight_packed": words(codes, bits), "weight_scale": scales}
    packed["weight_shape"] = torch.tensor(codes.shape)
    if zeros.min() < zeros.max():
        packed["weight_zero_point"] = words(zeros.T, bits).T
    if (groups.diff() < 0).any():
        packed["weight_g_idx"] = groups
    return packed


def pack_model(folder, reference, pack, settings):
    """Also overwrites the reference with what the file holds."""
    numbers, bits = np.random.default_rng(0), settings.get("bits", 4)
    middle = 1 << bits - 1
    spread = 0 if settings["sym"] else 2

    def change(tensors):
        for name, weight in reference.named_parameters():
            if not name.endswith("_proj.weight"):
                continue
            outputs, inputs = tensors.pop(name).shape
            codes = numbers.integers(0, 2 * middle, (outputs, inputs))
            zeros = middle + numbers.integers(-spread, spread + 1, (outputs, inputs // GROUP))
            scales = numbers.integers(8, 16, zeros.shape) / 128 / middle
            groups = np.arange(inputs, dtype=np.int32) // GROUP
            groups = numbers.permutation(groups) if settings.get("desc_act") else groups
            weight.data = torch.tensor(scales[:, groups] * (codes - zeros[:, groups])).float()
            parts = pack(codes, zeros, torch.tensor(scales).half(), torch.tensor(groups), bits)
            for ending, tensor in parts.items():
                tensors[name.removesuffix("weight") + ending] = tensor.contiguous()
        return {}

    rewrite(folder, change, quantization_config=settings)


AWQ = {"quant_method": "awq", "version": "gemm", "zero_point": True, "sym": False}
GPTQ = {"quant_method": "gptq", "sym": True}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "sym": True}
CASES = {
    "awq": (awq, AWQ, "Q4_1"),
    "gptq": (gptq, GPTQ, "Q4_0"),
    "gptq in 8 bits": (gptq, GPTQ | {"bits": 8}, "Q8_0"),
    "gptq with zeros and an order": (gptq, GPTQ | {"sym": False, "desc_act": True}, "Q4_1"),
    "gptq 2": (gptq_v2, GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, "Q4_1"),
    "compressed": (compressed, COMPRESSED, "Q4_0"),
    "compressed with zeros": (compressed, COMPRESSED | {"sym": False}, "Q4_1"),
    "compressed with an order": (compressed, COMPRESSED | {"desc_act": True}, "Q4_0"),
}


@pytest.mark.parametrize("case", CASES)
def test_integers_keep_their_width_and_their_values(tmp_path, case):
    pack, settings, width = CASES[case]
    reference = write_random_model(tmp_path, "llama", **SIZES)
    pack_model(tmp_path, reference, pack, settings)
    decoder = open_source(LocalOptions(str(tmp_path), skip_tokenizer_init=True)).decoder
    packed = [each for name, each in decoder.matrices.items() if name.endswith("_proj")]
    assert {each.stack[0].format for each in packed} == {width}
    with load(tmp_path, "cpu", activation_bits=16) as model:
        got = all_logprobs(model, IDS)
    np.testing.assert_allclose(got, reference_logprobs(reference, IDS), atol=0.005)


@pytest.mark.parametrize(
    ("ending", "tensor", "cause"),
    [
        ("qzeros", torch.zeros(1, 1, dtype=torch.int32), "up_proj do not fit each other"),
        ("scales", torch.zeros(3), r"lack the matrix .*up_proj\.scales"),
    ],
)
def test_parts_that_do_not_fit_are_named(tmp_path, ending, tensor, cause):
    pack_model(tmp_path, write_random_model(tmp_path, "llama", **SIZES), awq, AWQ)
    rewrite(tmp_path, lambda _: {f"model.layers.1.mlp.up_proj.{ending}": tensor})
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, "cpu")


def test_reordered_inputs_of_any_expert_are_refused(tmp_path):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    write_random_model(tmp_path, "qwen3_moe", **SIZES, **experts)

    def pack_one(tensors):
        module = "model.layers.1.mlp.experts.2.up_proj"
        codes = np.zeros(tensors.pop(f"{module}.weight").shape, int)
        groups = torch.arange(128, dtype=torch.int32) % 2
        parts = gptq(codes, np.full((64, 2), 8), torch.ones(64, 2), groups, 4)
        return {f"{module}.{ending}": part.contiguous() for ending, part in parts.items()}

    rewrite(tmp_path, pack_one, quantization_config=GPTQ)
    with pytest.raises(StartupError, match="experts with reordered inputs"):
        load(tmp_path, "cpu")


def test_a_description_counts_weights_and_not_words(tmp_path):
    reference = write_random_model(tmp_path, "llama", **SIZES)
    pack_model(tmp_path, reference, awq, AWQ)
    options = LocalOptions(str(tmp_path), skip_tokenizer_init=True)
    described = describe_files(options, find_files(options))
    assert described.parameter_count == reference.num_parameters()
    assert described.weight_type == "Q4_1"
