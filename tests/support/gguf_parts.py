"""The parts that `architectures.py` makes random GGUF files of."""

import shutil

import gguf
import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.gguf_files import Type, finish

Value = gguf.GGUFValueType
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

    def sigmoid_experts(self, layer, groups=1):
        self.experts(layer)
        self.keys |= {"expert_gating_func": 2, "expert_count": 6}
        self.matrix(f"{layer}ffn_gate_inp", 6, WIDTH)
        self.values(f"{layer}exp_probs_b.bias", 6)
        self.mlp(layer, "_exps", 6, width=32)
        if groups > 1:
            self.keys |= {"expert_group_count": groups, "expert_group_used_count": groups - 1}

    def drop(self, part):
        self.tensors = {name: each for name, each in self.tensors.items() if part not in name}

    def stack(self, name, *parts):
        """Replace the matrices of each layer that has them by one."""
        for layer in self.layers:
            if f"{layer}{parts[0]}.weight" in self.tensors:
                matrices = [self.tensors.pop(f"{layer}{part}.weight") for part in parts]
                self.tensors[f"{layer}{name}.weight"] = np.concatenate(matrices, axis=-2)

    def write(self, path, types=None):
        """`types` has the tensor types other than F32, by a part of the tensors' names."""
        writer = gguf.GGUFWriter(path, self.architecture)
        ends = {"tokenizer.ggml.eos_token_id": len(self.tokens) - 1}
        for key, value in (ends | self.keys | {"tokenizer.ggml.tokens": self.tokens}).items():
            name = key if key.startswith("tokenizer.") else f"{self.architecture}.{key}"
            if isinstance(value, np.ndarray):
                writer.add_key_value(name, value.tolist(), Value.ARRAY, Value.UINT64)
            else:
                kind = Value.UINT32 if type(value) is int else Value.get_type(value)
                writer.add_key_value(name, value, kind)
        for name, values in self.tensors.items():
            form = next((kind for part, kind in (types or {}).items() if part in name), Type.F32)
            writer.add_tensor(name, gguf.quantize(values, form), raw_dtype=form)
        finish(writer)
        return path
