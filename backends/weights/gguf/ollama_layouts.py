"""Translates the GGUF files of Ollama's own converter into llama.cpp's layout.

The differences are those that Ollama lists in `llama/compat/llama-ollama-compat.cpp`, and the keys
that its converter adds. A file in llama.cpp's layout passes unchanged.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from backends.contract.errors import StartupError
from backends.weights.gguf.reader import GgufFile
from backends.weights.tensors import from_floats

# Ollama keeps the vision tower, the audio encoder and their projectors in the same file.
MEDIA_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
_YARN_KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}
_SECTION_KEYS = ("mrope_sections", "rope.mrope_section")
_PRE_TOKENIZER = "tokenizer.ggml.pre"
# The models of Gemma 3 that have this context got it by scaling their rope, linearly.
_GEMMA3_LONG_CONTEXT = 131072
_GEMMA3_ROPE_FACTOR = 8.0
_LLAMA3_END_OF_TURN = 128009


class _Translation:
    """A copy of a file's header, to be changed. Its methods take keys without the architecture."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.path = file.path
        self.metadata = dict(file.metadata)
        self.tensors = {
            name: tensor
            for name, tensor in file.tensors.items()
            if not name.startswith(MEDIA_TENSORS)
        }
        self.had_media = len(self.tensors) < len(file.tensors)
        self._prefix = f"{architecture}."

    def get(self, key: str) -> Any:
        return self.metadata.get(self._prefix + key)

    def set(self, key: str, value: Any) -> None:
        self.metadata[self._prefix + key] = value

    def set_default(self, key: str, value: Any) -> None:
        if not self.get(key):
            self.set(key, value)

    def drop(self, *keys: str) -> None:
        for key in keys:
            self.metadata.pop(self._prefix + key, None)

    def expect(self, key: str, *, usual: bool) -> None:
        """Drop a flag that llama.cpp lacks, and refuse the value that it could not follow."""
        if self.get(key) not in (None, usual):
            value = str(self.get(key)).lower()
            raise StartupError(f"{self.path} sets {key} to {value}, which is not supported")
        self.drop(key)

    def rename_keys(self, renamed: dict[str, str]) -> None:
        for old, new in renamed.items():
            if self.get(old) is not None:
                self.set_default(new, self.get(old))
                self.drop(old)

    def rename_architecture(self, name: str) -> None:
        for key in [key for key in self.metadata if key.startswith(self._prefix)]:
            self.metadata[f"{name}.{key.removeprefix(self._prefix)}"] = self.metadata.pop(key)
        self.metadata["general.architecture"] = name
        self._prefix = f"{name}."

    def rename_tensors(self, pattern: str, replacement: str) -> None:
        self.tensors = {
            re.sub(pattern, replacement, name): tensor for name, tensor in self.tensors.items()
        }

    def name_pre_tokenizer(self, name: str) -> None:
        """The converter writes "default" for any that it does not recognise."""
        if self.metadata.get(_PRE_TOKENIZER) in (None, "", "default"):
            self.metadata[_PRE_TOKENIZER] = name


def in_llama_cpp_layout(file: GgufFile) -> GgufFile:
    architecture = file.required("general.architecture", str)
    translate = _TRANSLATORS.get(architecture)
    if translate is None:
        return file
    translation = _Translation(file, architecture)
    translate(translation)
    return GgufFile(file.path, translation.metadata, translation.tensors)


def _llama(file: _Translation) -> None:
    tokens = file.metadata.get("tokenizer.ggml.tokens") or []
    if tokens[_LLAMA3_END_OF_TURN : _LLAMA3_END_OF_TURN + 1] == ["<|eot_id|>"]:
        file.name_pre_tokenizer("llama-bpe")


def _gemma3(file: _Translation) -> None:
    if "dense.0.weight" in file.tensors:
        _embedding_gemma(file)
    has_nested_keys = file.get("rope.local.freq_base") or file.get("rope.global.freq_base")
    has_epsilon = file.get("attention.layer_norm_rms_epsilon")
    if has_epsilon and not (has_nested_keys or file.had_media):
        return
    file.rename_keys(_YARN_KEYS)
    file.rename_keys({"rope.global.freq_base": "rope.freq_base"})
    file.rename_keys({"rope.local.freq_base": "rope.freq_base_swa"})
    file.set_default("rope.freq_base", 1e6)
    file.set_default("attention.layer_norm_rms_epsilon", 1e-6)
    if file.get("context_length") == _GEMMA3_LONG_CONTEXT:
        file.set_default("rope.scaling.type", "linear")
        file.set_default("rope.scaling.factor", _GEMMA3_ROPE_FACTOR)
    file.metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    # The vocabulary may end in tokens for pictures, which have no embedding.
    embedding = file.tensors.get("token_embd.weight")
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
        if embedding and isinstance(file.metadata.get(key), list):
            file.metadata[key] = file.metadata[key][: embedding.shape[0]]


def _embedding_gemma(file: _Translation) -> None:
    file.rename_architecture("gemma-embedding")
    file.drop("attention.sliding_window_pattern")
    file.rename_tensors(r"^dense\.0\.", "dense_2.")
    file.rename_tensors(r"^dense\.1\.", "dense_3.")
    file.rename_tensors(r"^norm\.", "output_norm.")


def _gemma4(file: _Translation) -> None:
    file.rename_tensors(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")
    if file.metadata.get("tokenizer.ggml.model") == "llama":
        file.metadata["tokenizer.ggml.model"] = "gemma4"
        # Ollama's renderer writes it instead.
        file.metadata["tokenizer.ggml.add_bos_token"] = True


def _glm4_moe_lite(file: _Translation) -> None:
    file.rename_architecture("deepseek2")
    # A head's keys and values are equally wide. The keys that should say so may be wrong.
    for key in ("attention.key_length_mla", "attention.value_length_mla"):
        file.set(key, file.get("attention.key_length"))
    file.metadata[_PRE_TOKENIZER] = "glm4"


def _gpt_oss(file: _Translation) -> None:
    file.rename_architecture("gpt-oss")
    file.rename_tensors(r"\.attn_out\.", ".attn_output.")
    file.rename_tensors(r"\.attn_sinks$", ".attn_sinks.weight")
    file.rename_tensors(r"\.ffn_norm\.", ".post_attention_norm.")
    if gates := file.tensors.get("blk.0.ffn_gate_exps.weight"):
        file.set_default("expert_feed_forward_length", gates.shape[-2])
    file.set_default("rope.scaling.type", "yarn")
    file.name_pre_tokenizer("gpt-4o")


def _lfm2(file: _Translation) -> None:
    if "token_embd_norm.weight" in file.tensors:
        return
    file.rename_tensors(r"^output_norm\.", "token_embd_norm.")
    file.metadata[_PRE_TOKENIZER] = "lfm2"
    # The key has the config's number, which the model then reduces.
    if gate := file.tensors.get("blk.0.ffn_gate.weight"):
        file.set("feed_forward_length", gate.shape[0])


def _mistral3(file: _Translation) -> None:
    file.rename_keys(_YARN_KEYS)
    file.rename_keys({"rope.scaling_beta": "attention.temperature_scale"})
    if file.get("rope.scaling.mscale") == 1:
        file.drop("rope.scaling.mscale")
    file.drop("image_token_index", "spatial_merge_size")
    file.name_pre_tokenizer("tekken")


def _nemotron_h(file: _Translation) -> None:
    file.rename_tensors(r"\.ffn_latent_in\.", ".ffn_latent_down.")
    file.rename_tensors(r"\.ffn_latent_out\.", ".ffn_latent_up.")
    for name, tensor in list(file.tensors.items()):
        if name.endswith(".ffn_latent_down.weight"):
            file.set_default("moe_latent_size", tensor.shape[0])
        elif name.startswith("mtp."):
            del file.tensors[name]
    file.name_pre_tokenizer("tekken")


def _qwen3(file: _Translation) -> None:
    file.expect("norm_top_k_prob", usual=True)
    # These concern pictures.
    file.rename_keys(dict.fromkeys(_SECTION_KEYS, "rope.dimension_sections"))
    file.drop("rope.mrope_interleaved")
    file.drop("image_token_id", "vision_start_token_id", "vision_end_token_id")
    if file.get("rope.scaling.type") in ("default", "mrope"):
        file.drop("rope.scaling.type")


def _qwen3_vl(file: _Translation) -> None:
    _qwen3(file)
    file.name_pre_tokenizer("qwen2")


def _qwen25_vl(file: _Translation) -> None:
    file.rename_architecture("qwen2vl")
    _qwen3_vl(file)


def _qwen3_next(file: _Translation) -> None:
    file.expect("ssm.v_head_reordered", usual=False)
    _qwen_hybrid(file)


def _qwen35(file: _Translation) -> None:
    file.expect("ssm.v_head_reordered", usual=True)
    _qwen_hybrid(file)


def _qwen_hybrid(file: _Translation) -> None:
    _qwen3(file)
    kv_heads = file.get("attention.head_count_kv")
    if isinstance(kv_heads, list) and 0 in kv_heads:
        file.set_default("attention.recurrent_layers", [count == 0 for count in kv_heads])
    file.rename_tensors(r"\.ssm_dt$", ".ssm_dt.bias")
    _move_prediction_layer(file)


_PREDICTION_TENSORS = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}


def _move_prediction_layer(file: _Translation) -> None:
    """Make the tensors under `mtp.` the last block, as llama.cpp has them."""
    names = [name for name in file.tensors if name.startswith("mtp.")]
    tensors = {name: file.tensors.pop(name) for name in names}
    layers = file.get("block_count")
    # Its experts are not stacked, and the model answers alike without the layer.
    has_experts = any(".experts." in name for name in names)
    if not names or has_experts or not isinstance(layers, int):
        return
    for name, tensor in tensors.items():
        ending = _PREDICTION_TENSORS.get(name, name.removeprefix("mtp.layers.0."))
        # The converter adds one to the other norms, and forgets these.
        moved = from_floats(tensor.floats() + 1) if "norm" in ending else tensor
        file.tensors[f"blk.{layers}.{ending}"] = moved
    file.set("block_count", layers + 1)
    file.set("nextn_predict_layers", 1)


_TRANSLATORS: dict[str, Callable[[_Translation], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moelite": _glm4_moe_lite,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "qwen25vl": _qwen25_vl,
    "qwen3next": _qwen3_next,
    "qwen3vl": _qwen3_vl,
    "qwen3vlmoe": _qwen3_vl,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}
