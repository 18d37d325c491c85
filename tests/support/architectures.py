"""Random GGUF files, spelled out in llama.cpp's own keys and tensor names. They owe nothing to our
mapping, and llama.cpp refuses a file that has a tensor too few or too many."""

import shutil

import gguf
import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.gguf_files import Type, finish

TOKENS = [*sorted(ByteLevel.alphabet()), "ab", "<1>", "<2>", "<3>", "<|endoftext|>"]
WIDTH, MLP, HEADS, KV_HEADS, HEAD, EXPERTS = 64, 96, 4, 2, 32, 5


def llama_cpp(program):
    if not (path := shutil.which(program)):
        pytest.skip(f"llama.cpp's {program} is not on the PATH")
    return path


class File:
    def __init__(self, architecture, layers):
        self.architecture, self.layers = architecture, [f"blk.{at}." for at in range(layers)]
        self.tokens, self.tensors, self._numbers = list(TOKENS), {}, np.random.default_rng(0)
        self.keys = {
            "block_count": layers,
            "context_length": 512,
            "embedding_length": WIDTH,
            "feed_forward_length": MLP,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
            "attention.key_length": HEAD,
            "attention.value_length": HEAD,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 5e4,
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.merges": ["a b"],
        }
        self.matrix("token_embd", len(TOKENS), WIDTH)
        self.norms("", "output_norm")

    def values(self, name, *shape, mean=0.0, spread=0.2):
        self.tensors[name] = self._numbers.normal(mean, spread, shape).astype(np.float32)

    def matrix(self, name, *shape, bias=False):
        self.values(f"{name}.weight", *shape, spread=shape[-1] ** -0.5)
        if bias:
            self.values(f"{name}.bias", *shape[:-1])

    def norms(self, layer, names, width=WIDTH, mean=1.0):
        for name in names.split():
            self.values(f"{layer}{name}.weight", width, mean=mean, spread=0.2 * mean)

    def attention(self, layer, head=HEAD, kv_heads=KV_HEADS, *, bias=False, gated=False):
        for name, heads in (("q", HEADS * (1 + gated)), ("k", kv_heads), ("v", kv_heads)):
            self.matrix(f"{layer}attn_{name}", heads * head, WIDTH, bias=bias)
        self.matrix(f"{layer}attn_output", WIDTH, HEADS * head)

    def mlp(self, layer, ending="", *stack, width=MLP, bias=False):
        for name, shape in (("gate", 1), ("up", 1), ("down", -1)):
            self.matrix(f"{layer}ffn_{name}{ending}", *stack, *(width, WIDTH)[::shape], bias=bias)

    def experts(self, layer, *, bias=False):
        self.keys |= {"expert_count": EXPERTS, "expert_used_count": 2}
        self.keys["expert_feed_forward_length"] = 32
        self.matrix(f"{layer}ffn_gate_inp", EXPERTS, WIDTH, bias=bias)
        self.mlp(layer, "_exps", EXPERTS, width=32, bias=bias)

    def write(self, path, types=None):
        """`types` has the tensor types other than F32, by a part of the tensors' names."""
        writer = gguf.GGUFWriter(path, self.architecture)
        ends = {"tokenizer.ggml.eos_token_id": len(self.tokens) - 1}
        for key, value in (ends | self.keys | {"tokenizer.ggml.tokens": self.tokens}).items():
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else kind
            name = key if key.startswith("tokenizer.") else f"{self.architecture}.{key}"
            writer.add_key_value(name, value, kind)
        for name, values in self.tensors.items():
            form = next((kind for part, kind in (types or {}).items() if part in name), Type.F32)
            writer.add_tensor(name, gguf.quantize(values, form), raw_dtype=form)
        finish(writer)
        return path


def plain(architecture, keys=None, *, bias=False, head_norms=False, layers=4):
    file = File(architecture, layers)
    file.keys |= keys or {}
    for layer in file.layers:
        file.norms(layer, "attn_norm ffn_norm")
        file.attention(layer, bias=bias)
        file.norms(layer, "attn_q_norm attn_k_norm" * head_norms, HEAD)
        file.experts(layer) if architecture.endswith("moe") else file.mlp(layer)
    return file


def narrow_heads(file):
    """For architectures in which llama.cpp takes the heads to add up to the model's width."""
    file.keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), WIDTH // HEADS)
    for layer in file.layers:
        file.attention(layer, WIDTH // HEADS, bias=f"{layer}attn_q.bias" in file.tensors)
    return file


def yarn(**more):
    given = {"type": "yarn", "factor": 8.0, "original_context_length": 64, **more}
    return {f"rope.scaling.{key}": value for key, value in given.items()}


def qwen2():
    file = narrow_heads(plain("qwen2", bias=True))
    file.matrix("output", len(TOKENS), WIDTH, bias=True)
    return file


def qwen35(architecture="qwen35", value_heads=6, drafting=0, size=16):
    file, key_heads = File(architecture, 4 + drafting), 2
    values = value_heads * size
    file.keys |= {
        "rope.dimension_count": 8,
        "rope.dimension_sections": [2, 1, 1, 0],
        "full_attention_interval": 4,
        "nextn_predict_layers": drafting,
        "ssm.conv_kernel": 4,
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
    }
    for index, layer in enumerate(file.layers):
        file.norms(layer, "attn_norm post_attention_norm")
        if architecture == "qwen35":
            file.mlp(layer)
        else:
            file.experts(layer)
            file.keys["expert_shared_feed_forward_length"] = 40
            file.mlp(layer, "_shexp", width=40)
            file.matrix(f"{layer}ffn_gate_inp_shexp", WIDTH)
        if index >= 4:
            file.matrix(f"{layer}nextn.eh_proj", WIDTH, 2 * WIDTH)
            file.norms(layer, "nextn.enorm nextn.hnorm nextn.shared_head_norm")
        if index >= 3:
            file.attention(layer, gated=True)
            file.norms(layer, "attn_q_norm attn_k_norm", HEAD)
            continue
        channels = 2 * key_heads * size + values
        file.matrix(f"{layer}attn_qkv", channels, WIDTH)
        file.matrix(f"{layer}attn_gate", values, WIDTH)
        file.matrix(f"{layer}ssm_conv1d", channels, 4)
        file.values(f"{layer}ssm_dt.bias", value_heads)
        file.values(f"{layer}ssm_a", value_heads, mean=-0.15, spread=0.03)
        file.matrix(f"{layer}ssm_alpha", value_heads, WIDTH)
        file.matrix(f"{layer}ssm_beta", value_heads, WIDTH)
        file.norms(layer, "ssm_norm", size)
        file.matrix(f"{layer}ssm_out", WIDTH, values)
    return file


def gemma3():
    keys = {
        "attention.sliding_window": 21,
        "rope.scaling.type": "linear",
        "rope.scaling.factor": 8.0,
    }
    file = plain("gemma3", keys, head_norms=True, layers=7)
    for layer in file.layers:
        file.norms(layer, "post_attention_norm post_ffw_norm")
    return file


def gemma4(*, experts):
    """With experts it has keys as values; without, embeddings for each layer and shared keys."""
    file, wide, own, sharing = File("gemma4", 6), 64, 0 if experts else 32, 0 if experts else 2
    slides = [True, False] * 3
    kv_heads = [1 if experts and not each else KV_HEADS for each in slides]
    widths = [MLP * (1 + (index >= 6 - sharing)) for index in range(6)]
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        file.keys |= {name: wide, f"{name}_swa": HEAD}
    file.keys |= {
        "attention.head_count_kv": kv_heads,
        "attention.sliding_window": 21,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": sharing,
        "embedding_length_per_layer_input": own,
        "feed_forward_length": widths,
        "final_logit_softcapping": 4.0,
        "rope.freq_base_swa": 2e3,
    }
    file.tensors["rope_freqs.weight"] = np.array([1] * 8 + [1e30] * 24, np.float32)
    if own:
        file.matrix("per_layer_token_embd", len(TOKENS), 6 * own)
        file.matrix("per_layer_model_proj", 6 * own, WIDTH)
        file.norms("", "per_layer_proj_norm", own)
    for layer, sliding, heads, width in zip(file.layers, slides, kv_heads, widths, strict=True):
        file.norms(layer, "attn_norm ffn_norm post_attention_norm post_ffw_norm")
        file.attention(layer, head := HEAD if sliding else wide, heads)
        file.norms(layer, "attn_q_norm attn_k_norm", head, mean=head**-0.25)
        file.mlp(layer, width=width)
        file.values(f"{layer}layer_output_scale.weight", 1, mean=0.9, spread=0.1)
        if own:
            file.matrix(f"{layer}inp_gate", own, WIDTH)
            file.matrix(f"{layer}proj", WIDTH, own)
            file.norms(layer, "post_norm")
        if experts:
            file.experts(layer)
            halves = [file.tensors.pop(f"{layer}ffn_{name}_exps.weight") for name in ("gate", "up")]
            file.tensors[f"{layer}ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
            file.values(f"{layer}ffn_gate_inp.scale", WIDTH, mean=8.0)
            file.values(f"{layer}ffn_down_exps.scale", EXPERTS, mean=1.0)
            file.norms(layer, "pre_ffw_norm_2 post_ffw_norm_1 post_ffw_norm_2")
            if not sliding:
                del file.tensors[f"{layer}attn_v.weight"]
    return file


def gpt_oss():
    file = File("gpt-oss", 4)
    # llama.cpp rounds the ends of YaRN's ramp, which the model does not. Here they are whole.
    file.keys |= yarn(original_context_length=482) | {
        "rope.freq_base": 1.1e6,
        "context_length": 3856,
    }
    file.keys["attention.sliding_window"] = 21
    file.matrix("output", len(TOKENS), WIDTH)
    for layer in file.layers:
        file.norms(layer, "attn_norm post_attention_norm")
        file.attention(layer, bias=True)
        file.values(f"{layer}attn_output.bias", WIDTH)
        file.values(f"{layer}attn_sinks.weight", HEADS, mean=1.0, spread=1.0)
        file.experts(layer, bias=True)
    return file


def phi3():
    file = narrow_heads(File("phi3", 3))
    file.keys |= {"rope.dimension_count": 12, "rope.scaling.original_context_length": 64}
    file.keys["rope.scaling.attn_factor"] = 1.2
    file.values("rope_factors_long.weight", 6, mean=4.0, spread=1.0)
    file.values("rope_factors_short.weight", 6, mean=1.0)
    for layer in file.layers:
        file.norms(layer, "attn_norm ffn_norm")
        parts = [file.tensors.pop(f"{layer}attn_{name}.weight") for name in "qkv"]
        file.tensors[f"{layer}attn_qkv.weight"] = np.concatenate(parts)
        file.matrix(f"{layer}ffn_up", 2 * MLP, WIDTH)
        file.matrix(f"{layer}ffn_down", WIDTH, MLP)
    return file


def lfm2():
    file, kv_heads = File("lfm2", 4), [0, 0, KV_HEADS, 0]
    size = WIDTH // HEADS
    file.keys |= {"attention.head_count_kv": kv_heads, "shortconv.l_cache": 3}
    file.keys |= {"attention.key_length": size, "attention.value_length": size}
    file.tensors["token_embd_norm.weight"] = file.tensors.pop("output_norm.weight")
    for layer, attends in zip(file.layers, kv_heads, strict=True):
        file.norms(layer, "attn_norm ffn_norm")
        file.mlp(layer)
        if attends:
            file.attention(layer, size)
            file.norms(layer, "attn_q_norm attn_k_norm", size)
        else:
            file.matrix(f"{layer}shortconv.conv", WIDTH, 3)
            file.matrix(f"{layer}shortconv.in_proj", 3 * WIDTH, WIDTH)
            file.matrix(f"{layer}shortconv.out_proj", WIDTH, WIDTH)
    return file


GRANITE = {
    "attention.scale": 0.1,
    "embedding_scale": 3.0,
    "residual_scale": 0.4,
    "logit_scale": 0.8,
}
ARCHITECTURES = {
    "llama": lambda: plain("llama"),
    "llama with attn_factor": lambda: plain("llama", {"rope.scaling.attn_factor": 1.4}),
    "llama with yarn": lambda: plain("llama", yarn()),
    "smollm3": lambda: plain("smollm3"),
    "qwen2 with output.bias": qwen2,
    "qwen3": lambda: plain("qwen3", head_norms=True),
    "qwen3moe": lambda: plain("qwen3moe", head_norms=True),
    "qwen35": lambda: qwen35(value_heads=2),
    "qwen35 with more value heads and a drafting layer": lambda: qwen35(drafting=1),
    "qwen35moe": lambda: qwen35("qwen35moe"),
    "gemma3": gemma3,
    "gemma4": lambda: gemma4(experts=False),
    "gemma4 with experts": lambda: gemma4(experts=True),
    "gpt-oss": gpt_oss,
    "phi3": phi3,
    "granite": lambda: plain("granite", GRANITE),
    "lfm2": lfm2,
    "mistral3": lambda: plain(
        "mistral3",
        yarn(yarn_log_multiplier=1.0, yarn_beta_fast=4.0) | {"attention.temperature_scale": 0.4},
    ),
}
