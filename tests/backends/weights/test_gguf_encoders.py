"""GGUF files that embed or rerank mean what llama.cpp takes them to mean."""

import base64
import json
import subprocess

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from backends.weights.gguf.reader import GgufFile, read_gguf
from backends.weights.gguf.tokenizer import gguf_tokenizer
from tests.support.architectures import gemma3, plain
from tests.support.gguf_files import Type
from tests.support.gguf_parts import HEADS, MLP, WIDTH, File, llama_cpp
from tests.support.third_party import third_party_file
from tidemill import Engine, StartupError

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁the", "▁tide", "s", "▁turn", "ing", "▁.", "▁end"]
TEXT = "The tides turning. Ebb"
MEAN, CLS, LAST, RANK = 1, 2, 3, 4


def bert(pooling):
    file = File("bert", 2)
    file.tokens, file.tensors = list(WORDS), {}
    file.keys = {
        "block_count": 2,
        "context_length": 64,
        "embedding_length": WIDTH,
        "feed_forward_length": MLP,
        "attention.head_count": HEADS,
        "attention.causal": False,
        "attention.layer_norm_epsilon": 1e-12,
        "pooling_type": pooling,
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.token_type": [3] * 4 + [1] * 7,
        "tokenizer.ggml.token_type_count": 1,
        "tokenizer.ggml.mask_token_id": 0,
        **{
            f"tokenizer.ggml.{name}_token_id": at
            for at, name in enumerate(["padding", "unknown", "bos", "seperator"])
        },
    }
    for name, count in (("token_embd", len(WORDS)), ("token_types", 1), ("position_embd", 64)):
        file.matrix(name, count, WIDTH)
    norms = ["token_embd_norm"]
    for layer in file.layers:
        norms += [f"{layer}attn_output_norm", f"{layer}layer_output_norm"]
        for name in ("q", "k", "v", "output"):
            file.matrix(f"{layer}attn_{name}", WIDTH, WIDTH, bias=True)
        file.matrix(f"{layer}ffn_up", MLP, WIDTH, bias=True)
        file.matrix(f"{layer}ffn_down", WIDTH, MLP, bias=True)
    for name in norms:
        file.norms("", name)
        file.values(f"{name}.bias", WIDTH)
    return file


def nomic_bert():
    file = bert(MEAN)
    file.architecture = "nomic-bert"
    file.keys["rope.freq_base"] = 1000.0
    for part in ("position_embd", "attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_output.bias"):
        file.drop(part)
    file.drop("ffn_")
    for layer in file.layers:
        file.mlp(layer)
    file.stack("attn_qkv", "attn_q", "attn_k", "attn_v")
    return file


def modern_bert():
    file = nomic_bert()
    file.architecture = "modern-bert"
    file.keys |= {"attention.sliding_window": 4, "attention.sliding_window_pattern": 2}
    file.keys |= {"rope.freq_base_swa": 50.0, "attention.layer_norm_epsilon": 1e-5}
    for part in ("token_types", "output_norm", ".bias"):
        file.drop(part)
    file.norms("", "output_norm blk.0.ffn_norm blk.1.ffn_norm blk.1.attn_norm")
    file.stack("ffn_up", "ffn_gate", "ffn_up")
    return file


def gemma_embedding():
    file = gemma3()
    file.architecture = "gemma-embedding"
    file.keys |= {"pooling_type": MEAN, "attention.sliding_window": 8}
    for name, inputs, outputs in (("dense_2", WIDTH, 128), ("dense_3", 128, WIDTH)):
        file.matrix(name, outputs, inputs)
        file.keys |= {f"{name}_feat_in": inputs, f"{name}_feat_out": outputs}
    return file


def by_llama_cpp(path, text, *flags):
    command = [llama_cpp("llama-embedding"), "--model", path, "--prompt", text, *flags]
    printed = subprocess.check_output(
        [*command, "--embd-output-format", "array"], stderr=subprocess.DEVNULL
    )
    return json.loads(printed)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (lambda: bert(MEAN), Type.F32),
        (lambda: bert(CLS), Type.Q8_0),
        (lambda: plain("qwen3", {"pooling_type": LAST}, head_norms=True), Type.F32),
        (nomic_bert, Type.F32),
        (modern_bert, Type.F32),
        (gemma_embedding, Type.F32),
    ],
)
def test_embeddings_are_llama_cpps(tmp_path, build, kind):
    path = build().write(tmp_path / "model.gguf", {"ffn_up.weight": kind})
    with Engine(path) as engine:
        np.testing.assert_allclose(engine.embed(TEXT), by_llama_cpp(path, TEXT), atol=0.002)


def test_ollamas_embedding_gemma_is_llama_cpps(tmp_path):
    twin, file = gemma_embedding(), gemma_embedding()
    file.architecture = "gemma3"
    file.keys["attention.causal"] = False
    for old, new in (("dense_2", "dense.0"), ("dense_3", "dense.1"), ("output_norm", "norm")):
        file.tensors[f"{new}.weight"] = file.tensors.pop(f"{old}.weight")
    with Engine(twin.write(tmp_path / "twin.gguf")) as engine:
        wanted = engine.embed(TEXT)
    with Engine(file.write(tmp_path / "ollama.gguf")) as engine:
        np.testing.assert_array_equal(engine.embed(TEXT), wanted)


def test_a_berts_file_embeds_unless_its_keys_say_that_it_reranks(tmp_path):
    with Engine(bert(MEAN).write(tmp_path / "embeds.gguf")) as engine:
        [ours] = engine.embed([[2, 4, 5, 6, 7, 8, 9, 1, 3]])
        np.testing.assert_array_equal(engine.embed(TEXT), ours)
        assert np.linalg.norm(ours) == pytest.approx(1)
    file = bert(RANK)
    with pytest.raises(StartupError, match=r"lacks the tensor cls\.output"):
        Engine(file.write(tmp_path / "headless.gguf"))


@pytest.mark.slow
def test_a_score_is_llama_cpps(tmp_path):
    file = bert(RANK)
    file.matrix("cls", WIDTH, WIDTH, bias=True)
    file.matrix("cls.output", 1, WIDTH, bias=True)
    path = file.write(tmp_path / "model.gguf")
    [logit, *_] = by_llama_cpp(path, "the tide[SEP]turning", "--embd-normalize", "-1")
    with Engine(path) as engine:
        [result] = engine.rerank("the tide", ["turning"])
    assert result["relevance_score"] == pytest.approx(1 / (1 + np.exp(-logit)), abs=0.002)


def test_llama_cpps_vectors_for_word_pieces():
    path = third_party_file("gguf-vocab/ggml-vocab-bert-bge.gguf")
    tokenizer = gguf_tokenizer(read_gguf(path))
    *texts, _ = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_special_tokens=True) == [
            101,
            *map(int, line.split()),
            102,
        ], text


@pytest.mark.slow
def test_unigrams_split_as_xlm_robertas_own_tokenizer():
    own = Tokenizer.from_file(hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json"))
    described = json.loads(own.to_str())
    tokens, scores = map(list, zip(*described["model"]["vocab"], strict=True))
    keys = {
        "model": "t5",
        "tokens": tokens,
        "scores": scores,
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "precompiled_charsmap": list(
            base64.b64decode(described["normalizer"]["precompiled_charsmap"])
        ),
    }
    ours = gguf_tokenizer(
        GgufFile("f", {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, {})
    ).fast
    for text in (TEXT, "  Прилив  и\tотлив\n", "潮汐 ﬁn ２０ 🌊"):
        assert ours.encode(text, "b").ids == own.encode(text, "b").ids
