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
FAMILIES = {
    "qwen3.5": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}),
    "qwen3.5 moe": (
        "qwen3_5_moe_text",
        DELTA
        | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        | {"shared_expert_intermediate_size": 40},
    ),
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
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4}
        | {"logits_scaling": 1.5, "tie_word_embeddings": True},
    ),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 4, "full_attn_idxs": [2], "block_multiple_of": 7, "conv_bias": True},
    ),
    "ministral3": ("ministral3", {"head_dim": 12, "rope_parameters": GROWING}),
}
