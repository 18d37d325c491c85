"""Each of Ollama's layouts against its twin in llama.cpp's."""

import copy

import numpy as np
import pytest

from backends.models.graph_comparison import first_difference
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from tests.support import architectures
from tests.support.architectures import ARCHITECTURES
from tests.support.gguf_parts import TOKENS
from tests.support.local import all_logprobs, load
from tests.support.marks import sweep
from tests.support.models import random_ids

IDS = random_ids(90, below=len(TOKENS) - 1)
PRE = "tokenizer.ggml.pre"


def renamed(names, changes):
    for old, new in changes.items():
        for name in [name for name in names if old in name]:
            names[name.replace(old, new)] = names.pop(name)


def with_a_tower(file):
    file.matrix("v.blk.0.attn_q", 8, 8)
    file.matrix("mm.input_projection", 8, 8)
    file.keys["vision.block_count"] = 1


def qwen35(architecture="qwen35", drafting=0):
    twin = architectures.qwen35(architecture, drafting=drafting)
    file = copy.deepcopy(twin)
    with_a_tower(file)
    renamed(file.tensors, {"ssm_dt.bias": "ssm_dt"})
    for name in [name for name in file.tensors if name.startswith("blk.4.") and "norm" in name]:
        file.tensors[name] -= 1
        twin.tensors[name] = file.tensors[name] + 1
    prediction = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "shared_head_norm": "norm"}
    prediction["hnorm"] = "pre_fc_norm_hidden"
    renamed(file.tensors, {f"blk.4.nextn.{old}": f"mtp.{new}" for old, new in prediction.items()})
    renamed(file.tensors, {"blk.4.": "mtp.layers.0."})
    del file.keys["nextn_predict_layers"], file.keys["full_attention_interval"]
    sections = ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")
    file.keys |= {key: [2, 1, 1] for key in sections}
    file.keys |= {"block_count": 4, "attention.head_count_kv": [0, 0, 0, 2], "image_token_id": 7}
    file.keys |= {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True}
    return twin, file


def gemma3():
    twin = architectures.gemma3()
    twin.keys |= {"context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-6}
    twin.keys |= {"rope.freq_base_swa": 3e3, "tokenizer.ggml.add_space_prefix": False}
    twin.keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0] * len(TOKENS)}
    file = copy.deepcopy(twin)
    with_a_tower(file)
    file.keys["rope.local.freq_base"] = file.keys.pop("rope.freq_base_swa")
    file.keys["rope.global.freq_base"] = file.keys.pop("rope.freq_base")
    for key in [key for key in file.keys if key.endswith(("epsilon", "type", "factor", "prefix"))]:
        del file.keys[key]
    file.keys["tokenizer.ggml.eos_token_id"] = len(TOKENS) - 1
    file.tokens.append("<image_soft_token>")
    return twin, file


def gemma4():
    twin = architectures.gemma4(experts=True)
    twin.keys |= {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.bos_token_id": 257}
    file = copy.deepcopy(twin)
    with_a_tower(file)
    file.matrix("a.blk.0.attn_q", 8, 8)
    file.keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.add_bos_token": False}
    renamed(file.tensors, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})
    return twin, file


def gpt_oss():
    twin = architectures.gpt_oss()
    twin.keys[PRE] = "gpt-4o"
    file = copy.deepcopy(twin)
    file.architecture = "gptoss"
    file.keys[PRE] = "default"
    del file.keys["rope.scaling.type"], file.keys["expert_feed_forward_length"]
    changes = {"attn_output": "attn_out", "sinks.weight": "sinks"}
    renamed(file.tensors, changes | {"post_attention_norm": "ffn_norm"})
    return twin, file


def lfm2():
    twin = architectures.lfm2()
    twin.keys[PRE] = "lfm2"
    file = copy.deepcopy(twin)
    file.keys |= {PRE: "default", "feed_forward_length": 144}
    renamed(file.tensors, {"token_embd_norm": "output_norm"})
    return twin, file


def mistral3():
    twin = ARCHITECTURES["mistral3"]()
    twin.keys[PRE] = "tekken"
    file = copy.deepcopy(twin)
    with_a_tower(file)
    changes = {"yarn_log_multiplier": "mscale_all_dim", "yarn_beta": "beta"}
    renamed(file.keys, changes | {"attention.temperature_scale": "rope.scaling_beta"})
    file.keys |= {PRE: "default", "rope.scaling.mscale": 1.0, "spatial_merge_size": 2}
    return twin, file


def glm4moelite():
    twin = architectures.deepseek2(rotary=32)
    twin.keys[PRE] = "glm4"
    file = copy.deepcopy(twin)
    file.architecture = "glm4moelite"
    file.keys |= {PRE: "default", "attention.head_count_kv": 4}
    file.keys |= {"attention.key_length": 64, "attention.value_length": 64}
    file.keys |= {"attention.key_length_mla": 128, "attention.value_length_mla": 96}
    return twin, file


def nemotron_h_moe():
    twin = architectures.nemotron_h(experts=True, latent=48)
    file = copy.deepcopy(twin)
    del file.keys["moe_latent_size"]
    renamed(file.tensors, {"latent_down": "latent_in", "latent_up": "latent_out"})
    file.matrix("mtp.layers.0.eh_proj", 8, 8)
    return twin, file


def qwen3next():
    twin = architectures.qwen3next()
    file = copy.deepcopy(twin)
    renamed(file.tensors, {"ssm_dt.bias": "ssm_dt"})
    file.keys |= {"attention.head_count_kv": [0, 0, 0, 2], "norm_top_k_prob": True}
    return twin, file


def qwen3vlmoe():
    twin = ARCHITECTURES["qwen3vlmoe"]()
    file = copy.deepcopy(twin)
    with_a_tower(file)
    file.keys["rope.mrope_section"] = file.keys.pop("rope.dimension_sections")[:3]
    file.keys["norm_top_k_prob"] = True
    return twin, file


TWINS = {
    "glm4moelite": glm4moelite,
    "nemotron_h_moe": nemotron_h_moe,
    "qwen3next": qwen3next,
    "qwen3vlmoe": qwen3vlmoe,
    "qwen35": lambda: qwen35(drafting=1),
    "qwen35moe": lambda: qwen35("qwen35moe"),
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gptoss": gpt_oss,
    "lfm2": lfm2,
    "mistral3": mistral3,
}


def written(folder, name):
    twin, file = TWINS[name]()
    return twin.write(folder / "twin.gguf"), file.write(folder / "ollama.gguf")


def assert_same_graph(graph, other):
    assert first_difference(graph, other) is None
    for tensor, other_tensor in zip(graph.tensors, other.tensors, strict=True):
        assert np.array_equal(tensor.read(), other_tensor.read())


@pytest.mark.parametrize("name", TWINS)
def test_the_model_and_the_tokenizer_are_the_twins(tmp_path, caplog, name):
    twin, ollamas = (open_source(LocalOptions(str(path))) for path in written(tmp_path, name))
    assert_same_graph(ollamas.decoder, twin.decoder)
    if name == "qwen35":
        assert_same_graph(ollamas.draft_head, twin.draft_head)
    assert ollamas.tokenizer.fast.to_str() == twin.tokenizer.fast.to_str()
    # These files have only a stub of a tower.
    assert all(message.startswith("Serving text only") for message in caplog.messages)


def test_merged_matrices_are_those_of_the_twin(tmp_path):
    twin = architectures.qwen35().write(tmp_path / "twin.gguf")
    merged = architectures.merged(architectures.qwen35()).write(tmp_path / "merged.gguf")
    assert_same_graph(*(open_source(LocalOptions(str(path))).decoder for path in (merged, twin)))


@pytest.mark.parametrize("name", sweep(list(TWINS), quick=["mistral3"]))
def test_the_logprobs_are_the_twins_bit_for_bit(tmp_path, name):
    twin, ollamas = written(tmp_path, name)
    with load(twin, max_model_len=256) as expected, load(ollamas, max_model_len=256) as model:
        assert np.array_equal(all_logprobs(model, IDS), all_logprobs(expected, IDS))
