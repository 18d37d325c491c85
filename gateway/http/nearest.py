"""For each refused field, the nearest thing that works."""

_INSTEAD_OF = {
    "top_p, top_k or min_p": (
        *("typical_p", "tfs_z", "top_a", "top_n_sigma", "xtc_probability"),
        *("mirostat", "mirostat_mode"),
    ),
    "temperature": ("dynatemp_range",),
    "repetition_penalty, which counts the whole context": (
        "dry_multiplier",
        "no_repeat_ngram_size",
    ),
    "repeat_last_n": ("repetition_penalty_range",),
    "n, and choose among the replies": ("use_beam_search", "length_penalty", "best_of"),
    "logit_bias or a constraint": (
        *("bad_words", "allowed_token_ids", "logits_processors", "custom_logit_processor"),
    ),
    "logprobs": ("n_probs", "return_hidden_states"),
    "logprobs, which are the model's raw ones": ("logprobs_mode",),
    "token_ids_logprob in /generate": ("logprob_token_ids",),
    "the values as the model's own files define them": ("normalize", "use_activation"),
    "normalize": ("embd_normalize",),
    "stop": ("stop_regex",),
    "model, with the adapter merged in": ("lora", "lora_path", "lora_request"),
    "truncation on a chat": ("truncate_prompt_tokens",),
    "token ids": ("prompt_embeds", "input_embeds"),
    "a grammar": ("structural_tag", "whitespace_pattern", "guided_whitespace_pattern"),
    "additionalProperties in the schema": ("disable_additional_properties",),
    "tools": ("functions", "web_search_options", "mcp_servers"),
    "tool_choice and tool_calls": ("function_call",),
    "text": ("audio", "modalities"),
    "session_id for a stream that can be read again": ("store",),
    "the server's --chat-template": ("chat_template", "template"),
    "the text of a message": ("documents",),
    "/v1/completions": ("echo", "add_special_tokens"),
    "/v1/chat/completions": (
        *("tools", "chat_template_kwargs", "truncation", "image_data", "video_data"),
    ),
    "previous_response_id": ("conversation",),
    "instructions": ("prompt",),
    "stream": ("background",),
    "a URL or base64 data": ("file_id",),
    "/api/chat": ("context",),
    "the whole prompt, whose prefix is cached": ("session_params",),
}
NEAREST = {name: instead for instead, names in _INSTEAD_OF.items() for name in names}
