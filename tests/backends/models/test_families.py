"""Each family's whole output distribution against transformers, on small random weights."""

import ast
import json
import shutil

import numpy as np
import pytest

from backends.contract.errors import StartupError
from backends.models.families import MODEL_TYPES
from tests.support.families import (
    DELTA,
    FAMILIES,
    GEMMA4,
    GROUPED_EXPERTS,
    LATENT,
    NEMOTRON,
    NGRAMS,
    QWEN4,
    SHARED_EXPERT,
)
from tests.support.local import all_logprobs, load
from tests.support.models import random_ids, reference_logprobs, write_random_model

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
SMOLLM3 = {"num_hidden_layers": 5, "pad_token_id": None}
CASES = FAMILIES | {
    "gemma4 unified": ("gemma4_unified_text", GEMMA4),
    "qwen3.5 with wider values than keys": ("qwen3_5_text", DELTA | {"linear_value_head_dim": 50}),
    "granite 4 with a rope and no experts": (
        "granitemoehybrid",
        FAMILIES["granite 4"][1]
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    "deepseek v3 with plain queries": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ),
    "nemotron-h with narrow experts": (
        "nemotron_h",
        NEMOTRON | GROUPED_EXPERTS | {"moe_latent_size": 20, "norm_topk_prob": False},
    ),
    "lfm3 without gates or further norms": (
        "lfm3",
        FAMILIES["lfm3"][1] | {"use_sandwich_norm": False, "use_attention_gate": False},
    ),
    "qwen4 moe": ("qwen4_moe_text", QWEN4 | SHARED_EXPERT | NGRAMS | {"indexer_compress_ratio": 2}),
    "llama": ("llama", {}),
    "llama tied fp16": ("llama", {"tie_word_embeddings": True, "dtype": "float16"}),
    "llama sharded fp32": ("llama", {"dtype": "float32", "shard": "100KB"}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "llama without grouping": ("llama", {"num_key_value_heads": 6}),
    "mistral window": ("mistral", {"sliding_window": 37}),
    "qwen2 yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen2 window in one layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "smollm3": ("smollm3", SMOLLM3),
    "smollm3 with biases and windows": (
        "smollm3",
        SMOLLM3
        | {"attention_bias": True, "mlp_bias": True, "no_rope_layers": [0, 1, 1, 0, 1]}
        | {"use_sliding_window": True, "sliding_window": 20},
    ),
    "qwen3 moe": (
        "qwen3_moe",
        {
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 24,
            "norm_topk_prob": True,
        },
    ),
    "qwen3 moe with a dense layer": (
        "qwen3_moe",
        {
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 40,
            "mlp_only_layers": [0],
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(case, tmp_path):
    family, settings = CASES[case]
    reference, ids = write_random_model(tmp_path, family, **settings), random_ids(150)
    with load(tmp_path, max_num_batched_tokens=111, dtype="float32") as model:
        got = all_logprobs(model, ids)
    np.testing.assert_allclose(got, reference_logprobs(reference, ids), atol=0.002)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \(100, 72\).*\(128, 72\)"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
    ],
)
def test_weights_that_contradict_the_config_are_named(tiny, tmp_path, change, cause):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    config = json.loads((tiny / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)


def test_only_a_familys_own_file_knows_its_name(pytestconfig):
    root = pytestconfig.rootpath
    naming = {
        str(path.relative_to(root))
        for package in ("backends", "gateway", "scheduler")
        for path in (root / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in MODEL_TYPES
        if path.parent.name not in ("families", "formats", "projectors")
    }
    assert naming == {
        # These read and write the kinds of GGUF vocabulary, which are named after families.
        "backends/weights/gguf/tokenizer.py",
        "backends/weights/gguf/vocabulary.py",
        # And these have Ollama's names for its layouts and its renderers.
        "backends/weights/gguf/ollama_layouts.py",
        "backends/weights/gguf/ollama_projectors.py",
        "backends/chat/templates/built_in/__init__.py",
    }


def test_truncated_weights_are_named(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"cannot read .*model\.safetensors"):
        load(tmp_path)


def test_a_missing_vocabulary_is_named(tiny):
    with pytest.raises(StartupError, match="tokenizer"):
        load(tiny, skip_tokenizer_init=False)
