"""Writes the golden models. Their weights come from integer arithmetic alone."""

import json
import math
import zlib

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSpeechSeq2Seq,
)

from tests.support.encoders import ENCODER_SETTINGS
from tests.support.families import DELTA, FAMILIES
from tests.support.gguf_files import FACTORS, Type, finish, set_factors
from tests.support.models import AWKWARD_SIZES, rewrite
from tests.support.towers import SMALL_TOWERS, config_of

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
WIDE = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 32}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# Each has its family, its config and the options that it is loaded with.
FOLDERS = {name: (*each, {}) for name, each in FAMILIES.items()} | {
    "llama": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True}, {}),
    "mistral": ("mistral", {"sliding_window": 37}, {}),
    "qwen2": ("qwen2", {}, {}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_theta": 1e6}, {}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"head_dim": 12}, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "pad_token_id": None}, {}),
    "bert": ("bert", {}, {"task": "embed"}),
    "xlm-roberta": ("xlm-roberta", {}, {"task": "embed"}),
    **{
        name: (name, settings, {"task": "embed"})
        for name, settings in ({"nomic_bert": {}, "mpnet": {}} | ENCODER_SETTINGS).items()
    },
    "quantised to q8_0": ("llama", WIDE, {"quantization": "q8_0"}),
    "quantised to q4_0": ("qwen3_5_text", DELTA | WIDE, {"quantization": "q4_0"}),
    "16-bit activations": ("llama", WIDE, {"quantization": "q4_0", "activation_bits": 16}),
    "float32": ("llama", WIDE, {"dtype": "float32"}),
    "int8 cache": ("llama", WIDE, {"kv_cache_dtype": "int8"}),
}
# Each has its family and its image processor's config. Both scale the picture up and down.
SEEING_FOLDERS = {
    "idefics3 picture": (
        "idefics3",
        {"size": {"longest_edge": 44}, "max_image_size": {"longest_edge": 24}},
    ),
    "qwen3_vl picture": ("qwen3_vl", {"size": {"shortest_edge": 64, "longest_edge": 4000}}),
    "qwen3_vl_moe picture": ("qwen3_vl_moe", {"size": {"shortest_edge": 64, "longest_edge": 900}}),
    "gemma3 picture": (
        "gemma3",
        {"size": {"height": 48, "width": 48}, "pan_and_scan_min_crop_size": 30},
    ),
    "gemma4 picture": ("gemma4", {"max_soft_tokens": 70}),
    "gemma4_unified picture": ("gemma4_unified", {"max_soft_tokens": 70}),
    "mistral3 picture": ("mistral3", {"size": {"longest_edge": 60}}),
    "qwen2_5_vl picture": ("qwen2_5_vl", {"min_pixels": 64, "max_pixels": 4000}),
}
WHISPER = {"d_model": 48, "encoder_ffn_dim": 100, "decoder_ffn_dim": 72, "vocab_size": 333}
WHISPER |= {"encoder_layers": 2, "decoder_layers": 2, "max_source_positions": 275}
WHISPER |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "pad_token_id": 0}
HEARING_FOLDERS = {"whisper sound": ("whisper", WHISPER)}
SMALL_PICTURE = {"size": [37, 83], "detail": "high", "before": [5, 6], "after": [7, 8, 9]}
# Where the simple types have their float16 factors, as in `FACTORS`.
_SIMPLE = {kind: {0: 1} for kind in (Type.Q8_0, Type.Q5_0, Type.Q4_0)}
_SIMPLE |= {Type.Q4_1: {0: 1, 2: -7.5}, Type.Q5_1: {0: 1, 2: -15.5}, Type.MXFP4: {}}


def random_bytes(name, count):
    """SplitMix64, seeded by the name."""
    state = np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15 + zlib.crc32(
        name.encode()
    )
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return (state >> 56).astype(np.uint8)


def random_floats(name, shape):
    """Each is exact in every format. A matrix keeps the size of its input."""
    steps = random_bytes(name, math.prod(shape)).view(np.int8).reshape(shape).astype(np.float32)
    if name.endswith(("_min", "_max")):
        return np.asarray((1 + abs(steps) / 128) * (-1 if name.endswith("_min") else 1), "f")
    if len(shape) > 1:
        return steps / 2 ** (6 + shape[-1].bit_length() // 2)
    is_factor = "norm" in name.lower() and "bias" not in name
    return steps // 4 / 128 + (is_factor or name.endswith(("scale", "scalar")))


def write_folder(folder, family, settings, options):
    config = AutoConfig.for_model(family, **json.loads(json.dumps(AWKWARD_SIZES | settings)))
    kind = AutoModel if "task" in options else AutoModelForCausalLM
    write_weights(folder, kind.from_config(config))


def write_seeing_folder(folder, family, processor):
    model = AutoModelForImageTextToText.from_config(config_of(family, SMALL_TOWERS[family]))
    write_weights(folder, model)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def write_weights(folder, model):
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensors[name] = torch.from_numpy(random_floats(name, tensor.shape)).bfloat16()
    save_file(tensors, folder / "model.safetensors")


def write_fp8_folder(folder):
    def in_eight_bits(tensors):
        names = [name for name in tensors if name.endswith("_proj.weight")]
        scales = {f"{name}_scale": torch.tensor(0.3) for name in names}
        return scales | {name: (4 * tensors[name]).to(torch.float8_e4m3fn) for name in names}

    write_folder(folder, "llama", WIDE, {})
    rewrite(folder, in_eight_bits, quantization_config={"quant_method": "fp8"})


def random_rows(name, shape, kind):
    if kind in (Type.F32, Type.F16, Type.BF16):
        return gguf.quantize(random_floats(name, shape), kind)
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random_bytes(name, math.prod(shape) // count * size).reshape(-1, size)

    def scaled(exponent):
        for at, weight in (FACTORS | _SIMPLE)[kind].items():
            factors = (1 + np.arange(len(blocks)) % 7 / 8) * weight * 2.0**exponent
            set_factors(blocks, kind, at, factors)
        if kind == Type.MXFP4:
            blocks[:, 0] = 127 + exponent + np.arange(len(blocks)) % 2
        return blocks.reshape(shape[0], -1)

    return scaled(-2 - math.frexp(np.abs(gguf.dequantize(scaled(0), kind)).max())[1])


def write_file(path, kind):
    """A Llama of one layer, with every matrix of this type."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_block_count(1)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(8)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    outputs = {"attn_q": 256, "attn_k": 64, "attn_v": 64, "attn_output": 256, "ffn_gate": 512}
    shapes = {f"blk.0.{name}": (count, 256) for name, count in outputs.items()}
    shapes |= {"blk.0.ffn_up": (512, 256), "blk.0.ffn_down": (256, 512), "token_embd": (333, 256)}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random_rows(name, shape, kind), raw_dtype=kind)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", random_floats(name, (256,)))
    finish(writer)


def write_models(root, tensor_types):
    """Also writes `cases.json`, with each one's options."""
    cases = {}
    for name, (family, settings, options) in FOLDERS.items():
        write_folder(root / name, family, settings, options)
        cases[name] = {"model": str(root / name), **options}
    for name, (family, processor) in SEEING_FOLDERS.items():
        write_seeing_folder(root / name, family, processor)
        # To Gemma 4, high detail is a thousand tokens however small the picture is.
        detail = {"detail": "auto"} if "max_soft_tokens" in processor else {}
        cases[name] = {"model": str(root / name), "picture": SMALL_PICTURE | detail}
    for name, (family, settings) in HEARING_FOLDERS.items():
        config = AutoConfig.for_model(family, **settings)
        write_weights(root / name, AutoModelForSpeechSeq2Seq.from_config(config))
        cases[name] = {"model": str(root / name), "sound": True}
    for name in tensor_types:
        if name == "FP8":
            write_fp8_folder(path := root / name)
        else:
            write_file(path := root / f"{name}.gguf", Type[name])
        cases[name] = {"model": str(path)}
    (root / "cases.json").write_text(json.dumps(cases))
    return cases
