"""Random GGUF files, spelled out in llama.cpp's own keys and tensor names. They owe nothing to our
mapping, and llama.cpp refuses a file that has a tensor too few or too many."""

import numpy as np

from tests.support.gguf_parts import EXPERTS, HEAD, HEADS, KV_HEADS, MLP, TOKENS, WIDTH, File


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
            file.stack("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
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
        file.matrix(f"{layer}ffn_up", 2 * MLP, WIDTH)
        file.matrix(f"{layer}ffn_down", WIDTH, MLP)
    file.stack("attn_qkv", "attn_q", "attn_k", "attn_v")
    return file


def lfm2(architecture="lfm2"):
    file, kv_heads = File(architecture, 4), [0, 0, KV_HEADS, 0]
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


def qwen3next():
    file = qwen35("qwen3next")
    del file.keys["rope.dimension_sections"]
    for layer in file.layers[:3]:
        file.matrix(f"{layer}ssm_ba", 12, WIDTH)
    file.drop("ssm_alpha")
    file.drop("ssm_beta")
    return file


def merged(file):
    """As newer converters write the matrices that share their input."""
    file.stack("attn_qkv_gate", "attn_qkv", "attn_gate")
    file.stack("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    for part in ("attn", "ffn"):
        file.stack(f"hc_{part}_down_inject", f"hc_{part}_down", f"hc_{part}_inject")
    return file


def qwen4exp():
    file, streams, rank = qwen35("qwen4exp"), 4, 32
    wide = streams * WIDTH
    file.keys |= {
        "hyper_connection.count": streams,
        "hyper_connection.low_rank": rank,
        "attention.indexer.head_count": 8,
        "attention.indexer.key_length": HEAD,
        "attention.indexer.top_k": 64,
        "attention.compress_ratios": [0, 0, 0, 4],
        "embedding_length_per_layer_input": 32,
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 1,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 171,
        "ple.layer_multipliers": np.array([2**54 + 1, 3**33, 7**19], np.uint64),
        "ple.head_offsets": np.array([0, 53], np.uint64),
        "ple.head_vocab_sizes": np.array([53, 59], np.uint64),
    }
    for name in ("output_norm", "attn_norm", "post_attention_norm"):
        file.drop(name)
    mixers = [f"{layer}hc_{part}" for layer in file.layers for part in ("attn", "ffn")]
    for name in [*mixers, "output_hc"]:
        file.norms(name, "_norm", wide)
        file.matrix(f"{name}_down", rank, wide)
        file.matrix(f"{name}_up", wide, rank)
    for name in mixers:
        file.matrix(f"{name}_inject", streams, wide)
    file.matrix("per_layer_token_embd", 112, 32)
    file.matrix("blk.1.ple_key", wide, 64)
    file.matrix("blk.1.ple_value", WIDTH, 64)
    file.matrix("blk.1.ple_conv1d", wide, 4)
    file.norms("blk.1.", "ple_norm_key ple_norm_query ple_norm_conv", wide)
    file.matrix("blk.3.indexer.q_proj", 8 * HEAD, WIDTH)
    file.matrix("blk.3.indexer.k_proj", HEAD, WIDTH)
    file.norms("blk.3.", "indexer.q_norm indexer.k_norm", HEAD)
    return merged(file)


def olmo2():
    file = narrow_heads(plain("olmo2"))
    file.drop("attn_norm")
    file.drop("ffn_norm")
    file.matrix("output", len(TOKENS), WIDTH)
    for layer in file.layers:
        file.norms(layer, "post_attention_norm post_ffw_norm attn_q_norm")
        file.norms(layer, "attn_k_norm", WIDTH // HEADS * KV_HEADS)
    return file


def gemma2():
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}
    file = plain("gemma2", caps | {"attention.sliding_window": 21})
    for layer in file.layers:
        file.norms(layer, "post_attention_norm post_ffw_norm")
    return file


def with_experts(file):
    """For architectures whose experts are as wide as their MLPs would be."""
    for layer in file.layers:
        file.experts(layer)
    for name in ("gate", "up", "down"):
        file.drop(f"ffn_{name}.")
    file.keys["feed_forward_length"] = file.keys.pop("expert_feed_forward_length")
    return file


def lfm2moe():
    file = lfm2("lfm2moe")
    file.keys["leading_dense_block_count"] = 1
    for layer in file.layers[1:]:
        for name in ("gate", "up", "down"):
            file.drop(f"{layer}ffn_{name}.")
        file.sigmoid_experts(layer)
    return file


def lfm3():
    file = lfm2("lfm3")
    size = WIDTH // HEADS
    file.keys |= {
        "attention.head_count_kv": [0, KV_HEADS, KV_HEADS, 0],
        "attention.sliding_window": 21,
        "attention.sliding_window_pattern": [False, True, False, False],
        "rope.freq_base_swa": 2e3,
    }
    file.tensors["output_norm.weight"] = file.tensors.pop("token_embd_norm.weight")
    file.tensors["rope_freqs.weight"] = np.array([1] * 4 + [1e30] * 4, np.float32)
    file.drop("blk.1.shortconv")
    file.attention("blk.1.", size)
    file.norms("blk.1.", "attn_q_norm attn_k_norm", size)
    for layer in file.layers:
        file.norms(layer, "post_attention_norm post_ffw_norm")
    for layer in file.layers[1:3]:
        file.matrix(f"{layer}attn_gate", HEADS, WIDTH)
    return file


def with_shared_experts(file):
    """As DeepSeek V3 has them, after one dense layer."""
    file.keys |= {"leading_dense_block_count": 1, "expert_shared_count": 1} | ROUTER_WEIGHTS
    file.mlp(file.layers[0])
    for layer in file.layers[1:]:
        file.sigmoid_experts(layer, groups=3)
        file.mlp(layer, "_shexp", width=32)
    return file


def glm4moe():
    file = File("glm4moe", 3)
    file.keys["rope.dimension_count"] = HEAD // 2
    for layer in file.layers:
        file.norms(layer, "attn_norm post_attention_norm")
        file.attention(layer, bias=True)
        file.norms(layer, "attn_q_norm attn_k_norm", HEAD)
    return with_shared_experts(file)


def deepseek2(keys=None, rotary=16):
    file, latent, value_head, rank = File("deepseek2", 3), 96, 64, 40
    file.keys |= {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": rank,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotary,
        "attention.value_length": latent,
        "attention.key_length_mla": HEAD + rotary,
        "attention.value_length_mla": value_head,
        "rope.dimension_count": rotary,
    } | (keys or {})
    for layer in file.layers:
        file.norms(layer, "attn_norm ffn_norm")
        file.norms(layer, "attn_q_a_norm", rank)
        file.norms(layer, "attn_kv_a_norm", latent)
        file.matrix(f"{layer}attn_q_a", rank, WIDTH)
        file.matrix(f"{layer}attn_q_b", HEADS * (HEAD + rotary), rank)
        file.matrix(f"{layer}attn_kv_a_mqa", latent + rotary, WIDTH)
        file.values(f"{layer}attn_k_b.weight", HEADS, latent, HEAD, spread=latent**-0.5)
        file.matrix(f"{layer}attn_v_b", HEADS, value_head, latent)
        file.matrix(f"{layer}attn_output", WIDTH, HEADS * value_head)
    return with_shared_experts(file)


def add_mamba(file, layer):
    heads, groups, state, inner = 8, 2, 16, 2 * WIDTH
    channels = inner + 2 * groups * state
    file.keys |= {
        "ssm.conv_kernel": 4,
        "ssm.state_size": state,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner,
        "rope.scaling.finetuned": False,
    }
    file.matrix(f"{layer}ssm_in", inner + channels + heads, WIDTH)
    file.matrix(f"{layer}ssm_conv1d", channels, 4, bias=True)
    file.values(f"{layer}ssm_dt.bias", heads)
    file.values(f"{layer}ssm_a", heads, 1, mean=-0.15, spread=0.03)
    file.values(f"{layer}ssm_d", heads, 1, mean=1.0)
    file.values(f"{layer}ssm_norm.weight", groups, inner // groups, mean=1.0)
    file.matrix(f"{layer}ssm_out", WIDTH, inner)


def granitehybrid(*, experts):
    file = plain("granitehybrid", GRANITE, layers=3)
    file.keys["attention.head_count_kv"] = [0, KV_HEADS, 0]
    for layer in file.layers[::2]:
        for name in ("q", "k", "v", "output"):
            file.drop(f"{layer}attn_{name}.")
        add_mamba(file, layer)
    if experts:
        with_experts(file).keys["expert_shared_feed_forward_length"] = 40
        for layer in file.layers:
            file.mlp(layer, "_shexp", width=40)
    return file


def nemotron_h(*, experts, latent=None):
    file = File("nemotron_h_moe" if experts else "nemotron_h", 4)
    file.keys["attention.head_count_kv"] = [0, 0, KV_HEADS, 0]
    file.keys["feed_forward_length"] = [0, 32, 0, 32]
    for layer in file.layers:
        file.norms(layer, "attn_norm")
    add_mamba(file, "blk.0.")
    file.attention("blk.2.")
    for layer in file.layers[1::2]:
        if not experts:
            file.mlp(layer, width=32)
            continue
        file.sigmoid_experts(layer)
        file.mlp(layer, "_shexp", width=40)
        file.keys |= ROUTER_WEIGHTS | {"expert_shared_feed_forward_length": 40}
        if latent:
            file.keys["moe_latent_size"] = latent
            file.matrix(f"{layer}ffn_latent_down", latent, WIDTH)
            file.matrix(f"{layer}ffn_latent_up", WIDTH, latent)
            file.matrix(f"{layer}ffn_up_exps", 6, 32, latent)
            file.matrix(f"{layer}ffn_down_exps", 6, latent, 32)
    for name in ("ffn_gate.", "ffn_gate_exps", "ffn_gate_shexp"):
        file.drop(name)
    return file


ROUTER_WEIGHTS = {"expert_weights_norm": True, "expert_weights_scale": 1.5}
SECTIONS = {"rope.dimension_sections": [6, 5, 5, 0]}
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
    "granitemoe": lambda: with_experts(plain("granitemoe", GRANITE)),
    "granitehybrid": lambda: granitehybrid(experts=False),
    "granitehybrid with experts": lambda: granitehybrid(experts=True),
    "olmo2": olmo2,
    "gemma2": gemma2,
    "llama with experts": lambda: with_experts(plain("llama")),
    "qwen3next": qwen3next,
    "qwen2vl": lambda: narrow_heads(
        plain("qwen2vl", {"rope.dimension_sections": [2, 3, 3, 0]}, bias=True)
    ),
    "qwen3vl": lambda: plain("qwen3vl", SECTIONS, head_norms=True),
    "qwen3vlmoe": lambda: plain("qwen3vlmoe", SECTIONS, head_norms=True),
    "lfm2moe": lfm2moe,
    "glm4moe": glm4moe,
    "deepseek2": deepseek2,
    "deepseek2 with yarn": lambda: deepseek2(yarn(yarn_log_multiplier=0.1)),
    "nemotron_h": lambda: nemotron_h(experts=False),
    "nemotron_h_moe": lambda: nemotron_h(experts=True),
    "nemotron_h_moe with narrow experts": lambda: nemotron_h(experts=True, latent=48),
}
# The llama.cpp that `make test-slow` installs is too old for these.
NEWER_ARCHITECTURES = {
    "qwen35 with merged matrices": lambda: merged(qwen35()),
    "lfm3": lfm3,
    "qwen4exp": qwen4exp,
}
