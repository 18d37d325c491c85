"""For each refused field, the nearest thing that works."""

_TRUNCATION_SAMPLERS = "top_p, top_k or min_p"
_WHOLE_CONTEXT_PENALTY = "repetition_penalty, which counts the whole context"
_SEVERAL_CHOICES = "n, and choose among the replies"
_BIAS = "logit_bias or a constraint"
_MODELS_OWN = "the values as the model's own files define them"
_ADAPTER_NAME = "model, with the name that --lora-modules gives the adapter"
_CHAT = "/v1/chat/completions"

NEAREST = {
    # Sampling
    "tfs_z": _TRUNCATION_SAMPLERS,
    "top_a": _TRUNCATION_SAMPLERS,
    "mirostat": _TRUNCATION_SAMPLERS,
    "mirostat_mode": _TRUNCATION_SAMPLERS,
    "dynatemp_range": "temperature",
    "no_repeat_ngram_size": _WHOLE_CONTEXT_PENALTY,
    "repetition_penalty_range": "repeat_last_n",
    "use_beam_search": _SEVERAL_CHOICES,
    "length_penalty": _SEVERAL_CHOICES,
    "best_of": _SEVERAL_CHOICES,
    "bad_words": _BIAS,
    "allowed_token_ids": _BIAS,
    "logits_processors": _BIAS,
    "custom_logit_processor": _BIAS,
    "stop_regex": "stop",
    "n_indent": "stop",
    "samplers": "the values that turn single samplers off",
    "min_keep": "top_k",
    "penalize_nl": "logit_bias",
    "penalty_prompt": "repeat_last_n",
    **dict.fromkeys(("banned_strings", "banned_regex", "banned_regex_case_insensitive"), _BIAS),
    "grammar_lazy": "tools in a chat",
    # Logprobs and vectors
    "n_probs": "logprobs",
    "return_hidden_states": "logprobs",
    "logprob_token_ids": "token_ids_logprob in /generate",
    "normalize": _MODELS_OWN,
    "use_activation": _MODELS_OWN,
    "embd_normalize": "normalize",
    "embed_dtype": "float32",
    "endianness": "little",
    "truncation_side": "right",
    "max_tokens_per_query": "a shorter query",
    "mm_processor_kwargs": "text",
    "label_token_ids": "/v1/decisions, or token_ids_logprob in /generate",
    "assets": "images",
    # Adapters
    "lora": _ADAPTER_NAME,
    "lora_path": _ADAPTER_NAME,
    "lora_request": _ADAPTER_NAME,
    # Tools and constraints
    "structural_tag": "a grammar",
    "whitespace_pattern": "a grammar",
    "guided_whitespace_pattern": "a grammar",
    "disable_additional_properties": "additionalProperties in the schema",
    "functions": "tools",
    "web_search_options": "tools",
    "mcp_servers": "tools",
    "function_call": "tool_choice and tool_calls",
    # Prompts
    "truncate_prompt_tokens": "truncation on a chat",
    "prompt_embeds": "token ids",
    "input_embeds": "token ids",
    "audio": "text",
    "modalities": "text",
    "chat_template": "the server's --chat-template",
    "template": "the server's --chat-template",
    "documents": "the text of a message",
    "file_id": "a URL or base64 data",
    "prompt": "instructions",
    # Speech
    "chunking_strategy": "auto, which cuts in pauses",
    **dict.fromkeys(("keywords", "hotwords"), "prompt"),
    "beam_size": "1",
    **dict.fromkeys(("translate", "task"), "/v1/audio/translations"),
    **dict.fromkeys(("offset_t", "duration"), "a file with only that part"),
    "word_timestamps": "timestamp_granularities[]",
    # Other routes
    "echo": "/v1/completions",
    "input_prefix": "/infill",
    "input_suffix": "/infill",
    "system_prompt": "the text of the prompt",
    "parse_special": "a message, in which control tokens stay text",
    "encoding_format": "/v1/embeddings",
    "add_special_tokens": "/v1/completions",
    "tools": _CHAT,
    "chat_template_kwargs": _CHAT,
    "truncation": _CHAT,
    "image_data": _CHAT,
    "video_data": _CHAT,
    # State on the server
    "store": "session_id for a stream that can be read again",
    "conversation": "previous_response_id",
    "background": "stream",
    "context": "/api/chat",
    "session_params": "the whole prompt, whose prefix is cached",
}
