"""A tower within a model's file, as Ollama's converter lays it out, is the one of our mmproj."""

import re

import numpy as np
import pytest
from safetensors.torch import load_file

from backends.models.graph_comparison import first_difference
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.weights.tensors import from_floats
from tests.support.marks import sweep
from tests.support.projectors import (
    GO_TEMPLATE,
    answer,
    load_seeing,
    pair_of,
    question,
    write_file,
    write_pair,
    write_safetensors,
)
from tests.support.stores import put_in_ollama, use_empty_stores

# What Ollama's converter replaces in transformers' names, in turn.
ATTENTION = {
    r"(self_attn|attention)\.([qkv])_proj": r"attn_\2",
    r"(transformer|encoder)\.layers": "blk",
}
MLP = {r"(mlp|feed_forward)\.(\w+)_proj": r"ffn_\2"}
QWEN = {"^(model.)?visual": "v", "blocks": "blk", r"attn\.proj": "attn_out"}
QWEN3 = QWEN | {"patch_embed.proj": "patch_embed", "merger_list": "merger"}
NAMES = {
    "gemma3": ATTENTION
    | {r"^vision_tower(\.embeddings)?": "v", "self_attn.out_proj": "attn_output"}
    | {"multi_modal_projector": "mm", "projection_weight": "projection.weight"},
    "gemma4": {r"\.linear\.": ".", "^model.vision_tower.(encoder.layers)": r"v.\1"}
    | ATTENTION
    | MLP
    | {"self_attn.o_proj": "attn_out", r"self_attn\.([qk])_norm": r"attn_\1_norm"}
    | {"input_layernorm": "ln1", "pre_feedforward_layernorm": "ln2"}
    | {"post_attention_layernorm": "attn_post_norm", "post_feedforward_layernorm": "ffn_post_norm"}
    | {".*input_proj": "v.patch_embd", ".*position_embedding_table": "v.position_embd.weight"}
    | {".*embedding_projection": "mm.input_projection"},
    "ministral3": ATTENTION
    | MLP
    | {"^vision_tower": "v", "ln_pre": "encoder_norm", "attention.o_proj": "attn_output"}
    | {"attention_norm": "attn_norm", "multi_modal_projector": "mm"},
    "qwen2_5_vl": QWEN | MLP | {r"norm(\d)": r"ln\1"},
    "qwen3_vl": QWEN3,
    "qwen3_5": QWEN3,
}
SIZES = {"block_count": 2, "embedding_length": 64, "attention.head_count": 2, "patch_size": 4}
QWEN3_KEYS = {"block_count": 3, "shortest_edge": 256, "longest_edge": 1 << 16}
QWEN3_KEYS |= {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.6, 0.7]}
# Under `vision.`, and then the others.
KEYS = {
    "gemma3": ({"image_size": 32}, {"mm.tokens_per_image": 16}),
    "gemma4": ({"projector.scale_factor": 3}, {}),
    "ministral3": ({"image_size": 96, "rope.freq_base": 1e4}, {"spatial_merge_size": 2}),
    "qwen2_5_vl": ({"block_count": 3, "patch_size": 14, "fullatt_block_indexes": [1]}, {}),
    "qwen3_vl": (QWEN3_KEYS | {"deepstack_visual_indexes": [1, 2]}, {}),
    "qwen3_5": (QWEN3_KEYS, {}),
}


def converted(name, values):
    """Yield the tensors that Ollama makes of one."""
    if "attn.qkv" in name:
        for kind, part in zip("qkv", np.split(values, 3), strict=True):
            yield name.replace("attn.qkv", f"attn_{kind}"), part
    elif name == "v.patch_embed.proj.weight":
        yield from ((f"v.patch_embd_{frame}.weight", values[:, :, frame]) for frame in (0, 1))
    elif name == "v.patch_embed.weight":
        yield name, values.reshape(-1, *values.shape[2:])
    elif name == "v.patch_embd.weight":
        yield name, values.reshape(-1, 4, 4, 3).transpose(0, 3, 1, 2)
    else:
        yield name, np.atleast_1d(values + name.endswith("emb_norm.weight"))


def write_as_ollama(folder, name, path):
    tensors = {}
    for key, values in load_file(folder / "model.safetensors").items():
        if re.search("vis|multi_modal", key):
            for pattern, replacement in NAMES[name].items():
                key = re.sub(pattern, replacement, key)
            tensors |= converted(key, values.float().numpy())
    model = pair_of(folder, path).model
    architecture = model.metadata["general.architecture"]
    vision, others = KEYS[name]
    keys = {f"vision.{key}": value for key, value in (SIZES | vision).items()} | others
    metadata = model.metadata | {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata = {
        key.replace("qwen2vl", "qwen25vl").replace("dimension_sections", "mrope_section"): value
        for key, value in metadata.items()
        if key != "tokenizer.chat_template"
    }
    metadata["general.architecture"] = architecture.replace("qwen2vl", "qwen25vl")
    return metadata, model.tensors | tensors


@pytest.mark.parametrize("name", sweep(list(NAMES), quick=["gemma3", "qwen3_vl"]))
def test_an_embedded_tower_is_that_of_the_pair(tmp_path, caplog, name):
    folder = write_safetensors(tmp_path / "model", name)
    pair, _ = write_pair(folder, tmp_path / "pair" / "model.gguf")
    path = tmp_path / "ollama.gguf"
    write_file(path, *write_as_ollama(folder, name, path))
    ours, ollamas = (open_source(LocalOptions(str(each))) for each in (pair, path))
    assert not caplog.text
    assert first_difference(ours.decoder, ollamas.decoder) is None
    assert first_difference(ours.vision_tower, ollamas.vision_tower) is None
    for tensor, other in zip(ours.vision_tower.tensors, ollamas.vision_tower.tensors, strict=True):
        assert np.allclose(tensor.floats(), other.floats(), atol=1e-6)
    assert ours.config.text_config.rope_parameters == ollamas.config.text_config.rope_parameters
    for setting, value in ours.image_settings.items():
        assert ollamas.image_settings[setting] == pytest.approx(value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_model_in_ollamas_store_sees_as_the_pair(tmp_path, monkeypatch, name):
    use_empty_stores(tmp_path, monkeypatch)
    folder = write_safetensors(tmp_path / "model", name)
    pair, _ = write_pair(folder, tmp_path / "pair" / "model.gguf")
    metadata, tensors = write_as_ollama(folder, name, tmp_path / "ollama.gguf")
    # Gemma 3's files lack the placeholder, and Ollama quantises the values' matrix alone.
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens[:] = ["<unused9>" if token == "<image_soft_token>" else token for token in tokens]
    values = "v.blk.0.attn_v.weight"
    tensors[values] = from_floats(tensors[values]).convert("Q8_0")
    layers = {"model": write_file(tmp_path / "ollama.gguf", metadata, tensors).read_bytes()}
    if name == "gemma3":
        put_in_ollama(tmp_path, "mill", "latest", template=GO_TEMPLATE.encode(), **layers)
    else:
        put_in_ollama(tmp_path, "mill", "latest", {"renderer": "qwen3-vl-instruct"}, **layers)
    with load_seeing("mill") as ollamas, load_seeing(pair) as ours:
        ids, logprobs = answer(ollamas, question(name))
        expected_ids, expected = answer(ours, question(name))
    assert ids == expected_ids
    assert np.abs(logprobs - expected).max() < 0.05
