"""Checkpoints as they are published. Whatever changes results is used, or the start is refused."""

import copy
import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from backends.contract.errors import StartupError
from backends.weights.tensors import decode
from tests.support.families import FAMILIES
from tests.support.local import all_logprobs, load
from tests.support.models import (
    AWKWARD_SIZES,
    perturb,
    random_ids,
    reference_logprobs,
    rewrite,
    write_random_model,
)

IDS = random_ids(60, below=300)
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 72}
WRAPPED = {
    "qwen3_5": ("qwen3.5", QWEN_TOWER),
    "qwen3_5_moe": ("qwen3.5 moe", QWEN_TOWER),
    "qwen4_exp": ("qwen4 with experts and n-grams", QWEN_TOWER),
    "gemma3": ("gemma3", TOWER),
    "gemma4": ("gemma4 with an embedding for each layer and shared keys", TOWER),
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral"}),
}


def assert_runs_as(folder, reference, kind="cpu", **options):
    with load(folder, kind, **options) as model:
        got = all_logprobs(model, IDS)
    np.testing.assert_allclose(got, reference_logprobs(reference, IDS), atol=0.002)


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_text_beside_a_vision_tower_and_drafting_layers(tmp_path, caplog, wrapper):
    name, tower = WRAPPED[wrapper]
    family, settings = FAMILIES[name]
    text = copy.deepcopy(AWKWARD_SIZES | settings | {"model_type": family, "pad_token_id": 0})
    # Gemma 3 has no cap on its logits, and this class of transformers would not apply one.
    text |= {"final_logit_softcapping": None} if wrapper == "gemma3" else {}
    config = AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(tower))
    torch.manual_seed(0)
    perturb(reference := AutoModelForImageTextToText.from_config(config).eval())
    reference.save_pretrained(tmp_path)
    drafting = ("mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight")
    rewrite(tmp_path, lambda _: {name: torch.ones(8, 8) for name in drafting})
    assert_runs_as(tmp_path, reference)
    assert "Serving text only" in caplog.text


# Keys of the published configs, which transformers drops or renames when it saves one.
PUBLISHED_KEYS = {
    "deepseek v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "glm4 moe lite": {"first_k_dense_replace": 1, "rope_scaling": None, "rope_theta": 1e4},
    "granite 4": {"normalization_function": "rmsnorm", "rope_scaling": None},
    "nemotron-h": {"norm_eps": 1e-5, "time_step_limit": [0.0, 1e308], "partial_rotary_factor": 1.0},
    "qwen3 next": {"full_attention_interval": 4, "partial_rotary_factor": 0.25},
}


@pytest.mark.parametrize("name", PUBLISHED_KEYS)
def test_a_config_as_published_and_a_last_layer_that_drafts(tmp_path, name):
    family, settings = FAMILIES[name]
    reference = write_random_model(tmp_path, family, dtype="float32", **settings)
    config = AWKWARD_SIZES | settings | PUBLISHED_KEYS[name] | {"model_type": family}
    (tmp_path / "config.json").write_text(json.dumps(config))
    drafting = f"model.layers.{config['num_hidden_layers']}.eh_proj.weight"
    rewrite(tmp_path, lambda _: {drafting: torch.ones(8, 8)}, num_nextn_predict_layers=1)
    assert_runs_as(tmp_path, reference)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("F8_E4M3", "float8_e4m3fn"), ("F8_E5M2", "float8_e5m2"), ("F8_E8M0", "float8_e8m0fnu")],
)
def test_each_eight_bit_float_is_torchs(name, kind):
    codes = torch.arange(256, dtype=torch.uint8)
    wanted = codes.view(getattr(torch, kind)).float()
    np.testing.assert_array_equal(decode(codes.numpy(), name), wanted)


def in_fp8(reference, block, ending, widened=torch.bfloat16):
    """Also overwrites the reference with what the file holds."""

    def change(tensors):
        changed = {}
        for name, weight in reference.named_parameters():
            if not name.endswith("_proj.weight"):
                continue
            steps = [step or size for step, size in zip(block, weight.shape, strict=True)]
            grid = [-(-size // step) for size, step in zip(weight.shape, steps, strict=True)]
            scales = torch.rand(grid) / 200 + 0.002
            each = scales.repeat_interleave(steps[0], 0).repeat_interleave(steps[1], 1)
            each = each[: weight.shape[0], : weight.shape[1]]
            changed[name] = (weight.data / each).to(torch.float8_e4m3fn)
            changed[name + ending] = scales if any(block) else scales[0, 0]
            changed[name.replace("weight", "input_scale")] = torch.tensor(0.1)
            weight.data = (changed[name].float() * each).to(widened).float()
        return changed

    return change


@pytest.mark.parametrize(("family", "kind"), [("llama", "cpu"), ("olmo", "transformers")])
@pytest.mark.parametrize(
    ("block", "ending", "settings"),
    [
        ((0, 0), "_scale", {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ((0, 0), "_scale", {"quant_method": "fp8", "activation_scheme": "static"}),
        ((32, 16), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [32, 16]}),
        ((1, 0), "_scale", {"quant_method": "compressed-tensors", "format": "float-quantized"}),
    ],
    ids=["modelopt", "static", "blocks", "rows"],
)
def test_fp8_keeps_its_scales(tmp_path, family, kind, block, ending, settings):
    reference = write_random_model(tmp_path, family, pad_token_id=None)
    rewrite(tmp_path, in_fp8(reference, block, ending), quantization_config=settings)
    if kind == "cpu":
        assert_runs_as(tmp_path, reference)
        return
    with load(tmp_path, dtype="float32") as model, torch.inference_mode():
        expected = reference(torch.tensor([IDS])).logits[0].log_softmax(-1)
        np.testing.assert_allclose(all_logprobs(model, IDS), expected, atol=1e-4)


@pytest.mark.parametrize("block", [(0, 0), (1, 0), (32, 64)], ids=["tensor", "rows", "blocks"])
def test_fp8_in_whole_blocks_stays_at_eight_bits(tmp_path, block):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
    reference = write_random_model(tmp_path, "llama", **sizes)
    with load(tmp_path) as model:
        wide = model.info.details["weight_bytes"]
    settings = {"quant_method": "fp8", "weight_block_size": [32, 64]}
    change = in_fp8(reference, block, "_scale_inv", torch.float32)
    rewrite(tmp_path, change, quantization_config=settings)
    with load(tmp_path) as model:
        assert model.info.details["weight_bytes"] < 0.7 * wide
        error = np.abs(all_logprobs(model, IDS) - reference_logprobs(reference, IDS))
    assert error.max() < 0.005


def test_mxfp4_experts_keep_their_width(tmp_path):
    family, settings = FAMILIES["gpt-oss"]
    reference = write_random_model(
        tmp_path, family, **settings, hidden_size=64, intermediate_size=96
    )
    packed = {}
    for name, weight in reference.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales).float()
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}

    def change(tensors):
        for name in packed:
            tensors.pop(name.rpartition("_")[0], None)
        return packed

    rewrite(tmp_path, change, quantization_config={"quant_method": "mxfp4"})
    with load(tmp_path, activation_bits=16) as model:
        assert "mxfp4" in model.info.fingerprint
        error = np.abs(all_logprobs(model, IDS) - reference_logprobs(reference, IDS))
    assert error.max() < 0.005


def test_a_stored_head_wins_over_tied_embeddings(tmp_path):
    reference = write_random_model(tmp_path, "llama", tie_word_embeddings=False)
    rewrite(tmp_path, lambda _: {}, tie_word_embeddings=True)
    assert_runs_as(tmp_path, reference)


def test_a_head_that_is_a_copy_is_not_loaded_twice(tmp_path):
    write_random_model(tmp_path, "llama", tie_word_embeddings=True)
    with load(tmp_path) as model:
        alone = model.info.details["weight_bytes"]
    rewrite(tmp_path, lambda has: {"lm_head.weight": has["model.embed_tokens.weight"].clone()})
    with load(tmp_path) as model:
        assert model.info.details["weight_bytes"] == alone


@pytest.mark.parametrize("family", ["llama", "olmo"])
@pytest.mark.parametrize("spare", ["weight_scale", "bias"])
def test_a_tensor_that_would_be_lost_is_named(tmp_path, family, spare):
    write_random_model(tmp_path, family, pad_token_id=None)
    rewrite(tmp_path, lambda _: {f"model.layers.1.mlp.down_proj.{spare}": torch.ones(72)})
    with pytest.raises(StartupError, match=f"layers.1.mlp.down_proj.{spare}"):
        load(tmp_path)


def test_a_quantisation_that_nobody_reads_is_named(tmp_path):
    write_random_model(tmp_path, "llama")
    rewrite(tmp_path, lambda _: {}, quantization_config={"quant_method": "abacus"})
    with pytest.raises(StartupError, match="quantisation 'abacus'"):
        load(tmp_path)
