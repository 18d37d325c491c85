"""Adapters of a mixture's experts, against peft's own logprobs."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from backends.contract.errors import StartupError
from tests.backends.weights.test_lora import IDS, changed, train
from tests.backends.weights.test_lora_tokens import KINDS, assert_gives
from tests.support.families import EXPERTS, FAMILIES
from tests.support.local import load
from tests.support.models import reference_logprobs, rewrite, write_random_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

QWEN = "qwen3_moe", EXPERTS
GPT_OSS = FAMILIES["gpt-oss"]
# As in the real model, an expert is as wide as the rows.
SQUARE = GPT_OSS[0], GPT_OSS[1] | {"intermediate_size": 72}


def stacks(*names):
    return {"target_modules": [], "target_parameters": [f"experts.{name}" for name in names]}


BOTH = stacks("down_proj", "gate_up_proj")
CASES = {
    "qwen3": (QWEN, BOTH | {"target_modules": ["q_proj"]}),
    "the first stack": (QWEN, stacks("gate_up_proj")),
    "the second stack, square": (
        ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 72}),
        stacks("down_proj"),
    ),
    "other stacks in each layer": (
        QWEN,
        BOTH | {"target_parameters": ["0.mlp.experts.down_proj", "1.mlp.experts.gate_up_proj"]},
    ),
    "rslora with patterns": (
        QWEN,
        {
            "target_modules": [],
            "target_parameters": ["gate_up_proj", "down_proj", "gate.weight"],
            "use_rslora": True,
            "rank_pattern": {"experts.down_proj": 2},
            "alpha_pattern": {"gate_up_proj": 5, "gate.weight": 3},
        },
    ),
    "projections as modules": (QWEN, {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "all-linear": (QWEN, {}),
    "all-linear with dense layers": (FAMILIES["deepseek v3"], {"exclude_modules": ["kv_b_proj"]}),
    "mixtral": (FAMILIES["mixtral"], {}),
    "granite": (
        FAMILIES["granite moe"],
        BOTH | {"target_parameters": ["gate_up_proj", "down_proj", "router.weight"]},
    ),
    "gpt-oss": (GPT_OSS, BOTH),
    "gpt-oss, square": (SQUARE, BOTH),
    "gpt-oss, only square": (SQUARE, stacks("down_proj")),
    "gpt-oss with biases": (GPT_OSS, {"target_modules": ["q_proj"], "bias": "all"}),
    "gemma4": (FAMILIES["gemma4 with experts and keys as values"], BOTH),
    "whole stacks": (
        FAMILIES["gemma4 with experts and keys as values"],
        {"target_modules": ["q_proj"], "modules_to_save": ["experts"]},
    ),
    "lfm2": (FAMILIES["lfm2 moe"], BOTH),
    "no gate": (FAMILIES["nemotron-h"], stacks("up_proj", "down_proj")),
}


def trained(folder, model, lora):
    family, settings = model
    base = write_random_model(folder / "base", family, dtype="float32", **settings)
    return trained_on(base, folder / "adapter", lora)


def trained_on(base, folder, lora):
    before = reference_logprobs(base, IDS)
    expected = reference_logprobs(train(base, folder, **lora), IDS)
    assert np.abs(expected - before).max() > 0.1
    return expected


@pytest.mark.parametrize("case", CASES)
def test_experts_give_pefts_logprobs(tmp_path, case):
    expected = trained(tmp_path, *CASES[case])
    assert_gives(expected, tmp_path / "adapter", IDS, KINDS)


def in_the_older_layout(adapter, folder, count=5):
    """Up to 0.18, peft gave a stack of [expert, output, input] the transpose of B @ A."""
    older = changed(adapter, folder, peft_version="0.18.1")
    path = older / "adapter_model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        a, b = tensors[name], tensors[other]
        tensors[name] = b.unflatten(1, (-1, count)).permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[other] = a.unflatten(0, (count, -1)).permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, path)
    return older


@pytest.mark.parametrize("case", ["qwen3", "the second stack, square"])
def test_the_layout_of_an_older_peft(tmp_path, case):
    expected = trained(tmp_path, *CASES[case])
    older = in_the_older_layout(tmp_path / "adapter", tmp_path)
    assert_gives(expected, older, IDS)
    shutil.copytree(tmp_path / "base", older, dirs_exist_ok=True)
    assert_gives(expected, older, IDS, ["transformers"])


def test_experts_in_fp8(tmp_path):
    sizes = {"hidden_size": 96, "moe_intermediate_size": 32, "tie_word_embeddings": True}
    write_random_model(tmp_path / "base", "qwen3_moe", dtype="float32", **EXPERTS | sizes)

    def matrices_in(dtype):
        return lambda tensors: {
            name: tensor.to(torch.float8_e4m3fn).to(dtype)
            for name, tensor in tensors.items()
            if name.endswith("_proj.weight")
        }

    rewrite(tmp_path / "base", matrices_in(torch.float32))
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    lora = BOTH | {"target_modules": ["q_proj"], "trainable_token_indices": IDS[:2]}
    expected = trained_on(base, tmp_path / "adapter", lora)
    fp8 = {"quant_method": "fp8"}
    rewrite(tmp_path / "base", matrices_in(torch.float8_e4m3fn), quantization_config=fp8)
    assert_gives(expected, tmp_path / "adapter", IDS, atol=0.02)


def test_experts_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 64, "intermediate_size": 64}
    write_random_model(tmp_path / "base", GPT_OSS[0], dtype="float32", **GPT_OSS[1] | sizes)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    path = tmp_path / "base" / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        base.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, path)
    expected = trained_on(base, tmp_path / "adapter", BOTH)
    assert_gives(expected, tmp_path / "adapter", IDS, ["cpu"], atol=0.02)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [{"num_experts": 10}, {"moe_intermediate_size": 12}])
def test_another_models_experts_are_refused(tmp_path, kind, settings):
    trained(tmp_path, QWEN, BOTH)
    write_random_model(tmp_path / "other", "qwen3_moe", **EXPERTS | settings)
    with pytest.raises(StartupError, match=r"experts are .*, and its base's"):
        load(tmp_path / "adapter", kind, base_model=str(tmp_path / "other"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (BOTH, "target_parameters must name just those"),
        ({"r": 3}, "do not have the rank 3"),
        ({"peft_version": "0.19.0"}, "leaves open how the factors"),
    ],
)
def test_factors_that_could_mean_several_things_are_refused(tmp_path, settings, cause):
    trained(tmp_path, *CASES["the second stack, square"])
    with pytest.raises(StartupError, match=cause):
        load(changed(tmp_path / "adapter", tmp_path, **settings))
