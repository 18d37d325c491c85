"""Settings of small models that use all that their families can do."""

SLIDING, FULL = "sliding_attention", "full_attention"
DELTA = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 12,
}
GEMMA = {
    "num_hidden_layers": 6,
    "head_dim": 12,
    "sliding_window": 21,
    "final_logit_softcapping": 4.0,
    "pad_token_id": None,
}
GEMMA4 = GEMMA | {"layer_types": [SLIDING, FULL] * 3, "global_head_dim": 32}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.2],
    "long_factor": [1.5, 3.0, 7.0],
}
GROWING = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.4,
}
GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 4.0,
    "truncate": False,
    "original_max_position_embeddings": 128,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 40}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
GRANITE_EXPERTS = GRANITE | {"num_local_experts": 5, "intermediate_size": 24}
GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 96,
    "q_lora_rank": 20,
    "qk_rope_head_dim": 12,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
}
# As DeepSeek V3's config has it.
DEEPSEEK_ROPE = {
    "type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
NEMOTRON = {
    "head_dim": 12,
    "mamba_num_heads": 6,
    "mamba_head_dim": 12,
    "n_groups": 2,
    "ssm_state_size": 12,
    "hybrid_override_pattern": "M*-E",
    "num_hidden_layers": 4,
    "moe_shared_expert_intermediate_size": 40,
}
QWEN4 = DELTA | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", FULL],
    "rope_parameters": {
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
    "hc_count": 3,
    "hc_lowrank": 20,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
# Random prompts have this token, at which an n-gram ends.
NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 40,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 4,
    "eos_token_id": 171,
}
FAMILIES = {
    "qwen3.5": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}),
    "qwen3.5 moe": ("qwen3_5_moe_text", DELTA | SHARED_EXPERT),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"query_pre_attn_scalar": 12, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4 with an embedding for each layer and shared keys": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 333}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4 with experts and keys as values": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 5}
        | {"top_k_experts": 2, "moe_intermediate_size": 24},
    ),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 12, "num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 21}
        | {"swiglu_limit": 1.0, "rope_parameters": GPT_OSS_ROPE},
    ),
    "phi3": (
        "phi3",
        {"pad_token_id": None, "original_max_position_embeddings": 32}
        | {"rope_parameters": LONG_ROPE, "sliding_window": 70},
    ),
    "granite": ("granite", GRANITE),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 4, "full_attn_idxs": [2], "block_multiple_of": 7, "conv_bias": True},
    ),
    "ministral3": ("ministral3", {"head_dim": 12, "rope_parameters": GROWING}),
    "granite moe": ("granitemoe", GRANITE_EXPERTS),
    "granite 4": (
        "granitemoehybrid",
        GRANITE_EXPERTS
        | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
        | {"mamba_n_heads": 12, "mamba_d_state": 12, "shared_intermediate_size": 40},
    ),
    "olmo2": ("olmo2", {"pad_token_id": None}),
    "gemma2": (
        "gemma2",
        GEMMA | {"num_hidden_layers": 2, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 5, "intermediate_size": 24}),
    "qwen3 next": ("qwen3_next", DELTA | SHARED_EXPERT),
    "lfm2 moe": (
        "lfm2_moe",
        EXPERTS
        | {"layer_types": ["conv", FULL, "conv"], "num_hidden_layers": 3, "num_dense_layers": 1},
    ),
    "lfm3": (
        "lfm3",
        {"layer_types": ["conv", SLIDING, FULL], "num_hidden_layers": 3, "head_dim": 12}
        | {"sliding_window": 21, "conv_L_cache": 3, "pad_token_id": None},
    ),
    "glm4 moe": (
        "glm4_moe",
        GROUPED_EXPERTS | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True},
    ),
    "glm4 moe lite": ("glm4_moe_lite", LATENT | GROUPED_EXPERTS | {"n_group": 1, "topk_group": 1}),
    "deepseek v3": (
        "deepseek_v3",
        LATENT | GROUPED_EXPERTS | {"first_k_dense_replace": 1, "rope_scaling": DEEPSEEK_ROPE},
    ),
    "nemotron-h": ("nemotron_h", NEMOTRON | GROUPED_EXPERTS),
    "qwen4": ("qwen4_text", QWEN4),
    "qwen4 with experts and n-grams": (
        "qwen4_exp_text",
        QWEN4 | SHARED_EXPERT | NGRAMS | {"output_gate_type": "sigmoid"},
    ),
}
