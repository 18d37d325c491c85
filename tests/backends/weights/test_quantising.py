"""The K-quants, the mixes of formats, and the GGUF files that are saved with them."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from backends.contract.errors import StartupError
from backends.models.gguf_export import as_gguf
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.weights.gguf.reader import GgufFile, read_gguf
from backends.weights.gguf.tokenizer import gguf_tokenizer
from backends.weights.gguf.vocabulary import vocabulary_keys
from backends.weights.gguf.writer import write_gguf
from backends.weights.quantising import Precision, Quantiser
from backends.weights.tensors import decode, encode, from_floats
from tests.backends.models.test_families import LLAMA3, SMOLLM3, YARN
from tests.backends.weights.test_llama_cpp import largest_difference
from tests.support.families import FAMILIES
from tests.support.local import all_logprobs, load
from tests.support.marks import sweep
from tests.support.models import random_ids, reference_logprobs, write_random_model
from tests.support.server import run_tidemill
from tests.support.stand_in import CHATML, write_small_tokenizer
from tests.support.third_party import third_party_file

IDS = random_ids(60)
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 512}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# llama.cpp has its own rules for some settings, and for the sizes of some heads.
FOR_LLAMA_CPP = {
    "qwen3.5": {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "qwen3.5 moe": {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "lfm2": {"conv_bias": False},
    "phi3": {"sliding_window": None, "rope_parameters": {"rope_type": "default"}},
}
# Rounding tips a router's near ties, so all experts take part where it differs.
OTHER_SIZES = {
    "qwen3.5 moe": {"num_experts_per_tok": 5},
    "granite moe": {"num_experts_per_tok": 5, "intermediate_size": 32},
    "gemma2": {"query_pre_attn_scalar": 12},
    "gemma4 with experts and keys as values": {"top_k_experts": 5},
    "gemma4 with an embedding for each layer and shared keys": {"vocab_size_per_layer_input": 512},
}
NOT_SAVED = {"granitemoehybrid", "mixtral", "qwen3_next", "lfm2_moe", "lfm3", "nemotron_h"}
NOT_SAVED |= {"glm4_moe", "glm4_moe_lite", "deepseek_v3", "qwen4_text", "qwen4_exp_text"}
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": None}),
    "smollm3": ("smollm3", {"pad_token_id": None, "num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    **{
        name: (family, settings | FOR_LLAMA_CPP.get(name, {}) | OTHER_SIZES.get(name, {}))
        for name, (family, settings) in FAMILIES.items()
        if name != "gpt-oss" and family not in NOT_SAVED
    },
}


def write_model(folder, family, settings):
    write_small_tokenizer(folder)
    write_random_model(folder, family, **SIZES | settings)
    return folder


def saved(folder, mix):
    path = folder / "saved" / "model.gguf"
    path.parent.mkdir()
    write_gguf(as_gguf(open_source(LocalOptions(str(folder))), mix, path), lambda size: None)
    return path


@pytest.mark.parametrize(("target", "error"), [("Q4_K", 0.073), ("Q6_K", 0.0185)])
def test_a_k_quant_is_as_close_as_llama_cpps(target, error):
    """llama.cpp's own errors on normal weights are 0.0717 and 0.0178."""
    values = np.random.default_rng(0).normal(0, 0.02, (300, 512)).astype(np.float32)
    assert np.std(decode(encode(values, target), target) - values) / 0.02 < error


@pytest.mark.parametrize("target", ["Q4_K", "Q6_K"])
def test_a_k_quant_keeps_odd_blocks(target):
    rows = np.zeros((5, 256), np.float32)
    rows[1] = 0.5
    rows[2] = -0.5
    rows[3, 7] = 30
    rows[4] = 1e-40
    assert np.allclose(decode(encode(rows, target), target), rows, rtol=0.01, atol=1e-6)


def test_q4_k_m_has_llama_cpps_mix():
    def format_of(name, width=256, least=Precision.ANY):
        matrix = from_floats(np.zeros((1, width)))
        return Quantiser("q4_k_m", 16).convert(f"model.{name}.weight", matrix, least).format

    values = [format_of(f"layers.{layer}.self_attn.v_proj") for layer in range(16)]
    assert [layer for layer in range(16) if values[layer] == "Q6_K"] == [0, 1, 4, 7, 10, 13, 14, 15]
    assert format_of("layers.0.mlp.up_proj") == format_of("layers.2.mlp.down_proj") == "Q4_K"
    assert format_of("layers.0.mlp.up_proj", 96) == "Q5_0"
    assert format_of("embed_tokens", 96, Precision.HIGH) == "Q8_0"


@pytest.mark.parametrize("name", sweep(list(MODELS), quick=["llama", "qwen3.5", "granite moe"]))
def test_a_saved_model_is_the_one_that_is_quantised_on_load(tmp_path, name):
    folder = write_model(tmp_path, *MODELS[name])
    exact = {"activation_bits": 16, "max_model_len": 256}
    with (
        load(saved(folder, "q8_0"), **exact) as model,
        load(folder, quantization="q8_0", **exact) as other,
    ):
        difference = np.abs(all_logprobs(model, IDS) - all_logprobs(other, IDS))
    # Qwen3.5's heads have another order in the file, so their blocks are rounded otherwise.
    assert difference.mean() < (0.02 if "qwen3.5" in name else 0.001)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_runs_a_saved_model_alike(tmp_path, name):
    assert largest_difference(saved(write_model(tmp_path, *MODELS[name]), "q8_0")) < 0.3


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("mistral", {"sliding_window": 20}, "window of Attention"),
        ("llama", {"hidden_act": "gelu_new"}, "cannot state"),
        ("smollm3", SMOLLM3 | {"no_rope_layer_interval": 2}, "cannot state"),
        (*FAMILIES["gpt-oss"], "gpt_oss cannot be saved"),
    ],
)
def test_what_a_file_would_lose_is_refused(tmp_path, family, settings, cause):
    with pytest.raises(StartupError, match=cause):
        saved(write_model(tmp_path, family, settings), "q8_0")


def test_a_failure_leaves_no_file(tmp_path):
    def interrupt(size):
        raise KeyboardInterrupt

    source = open_source(LocalOptions(str(write_model(tmp_path / "model", "llama", {}))))
    with pytest.raises(KeyboardInterrupt):
        write_gguf(as_gguf(source, "q4_0", tmp_path / "model.gguf"), interrupt)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_command_saves_the_tokenizer_the_template_and_the_defaults(tmp_path):
    folder = write_model(tmp_path / "model", "llama", {"hidden_size": 256})
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 7}))
    out = tmp_path / "model.gguf"
    done = run_tidemill("quantize", folder, "--type", "Q4_K_M", "--out", out)
    assert (done.returncode, "100%" in done.stderr) == (0, True), done.stderr
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(out).tensors} == {
        "F32",
        "Q4_K",
        "Q6_K",
    }
    original, source = (open_source(LocalOptions(str(path))) for path in (folder, out))
    text = Path(__file__).read_text() + "<|im_end|>"
    assert source.tokenizer.fast.encode(text).ids == original.tokenizer.fast.encode(text).ids
    assert source.tokenizer.pretrained.chat_template == CHATML
    assert (source.generation_config["temperature"], source.generation_config["top_k"]) == (0.5, 7)
    assert "exists" in run_tidemill("quantize", folder, "--out", out).stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "llama-bpe", "qwen2", "gemma-4"])
def test_a_real_vocabulary_is_saved_so_that_it_splits_text_alike(name):
    path = third_party_file(f"gguf-vocab/ggml-vocab-{name}.gguf")
    file = read_gguf(path)
    original = gguf_tokenizer(file)
    keys = vocabulary_keys(original, original.size, [], file.metadata["general.architecture"])
    again = gguf_tokenizer(GgufFile(path, keys, {}))
    text = Path(__file__).read_text() + "Größe 潮汐磨坊 🌊"
    assert again.fast.encode(text).ids == original.fast.encode(text).ids


@pytest.mark.slow
def test_an_adapter_is_merged_into_the_file(tmp_path):
    from tests.backends.weights.test_lora import train

    write_small_tokenizer(tmp_path / "base")
    tuned = train(write_random_model(tmp_path / "base", "llama", **SIZES), tmp_path / "adapter")
    expected = reference_logprobs(tuned, IDS)
    with load(saved(tmp_path / "adapter", "q8_0")) as merged, load(tmp_path / "base") as base:
        assert np.abs(all_logprobs(merged, IDS) - expected).mean() < 0.02
        assert np.abs(all_logprobs(base, IDS) - expected).mean() > 0.2
