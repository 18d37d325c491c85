"""A small Qwen3-VL or Qwen3.5 with random weights and SmolLM2's vocabulary."""

import copy
import json

from tests.support.families import DELTA, EXPERTS

MARKER = "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    f"{{% elif message.role == 'user' %}}{MARKER}"
    "{% endif %}{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def write_qwen_vl(folder, tokenizer, family="qwen3_vl"):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(list(TOKENS.values()), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    is_hybrid = not family.startswith("qwen3_vl")
    rope |= {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5} if is_hybrid else {}
    config = AutoConfig.for_model(
        family,
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": 72,
            "intermediate_size": 100,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "max_position_embeddings": 4096,
            "rope_parameters": rope,
            **(DELTA if is_hybrid else {}),
            **(EXPERTS if family.endswith("moe") else {}),
        },
        vision_config={
            "depth": 3,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_heads": 2,
            "out_hidden_size": 72,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [] if is_hybrid else [0, 1],
        },
        tie_word_embeddings=True,
        **{name: tokenizer.convert_tokens_to_ids(text) for name, text in TOKENS.items()},
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.2
            weight.normal_(weight.mean() if "norm" in name else 0.0, spread)
    model.to(torch.bfloat16).save_pretrained(folder)
    processor = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 4096, "longest_edge": 1 << 24},
        "patch_size": 16,
        "image_mean": [0.5, 0.4, 0.3],
        "image_std": [0.5, 0.6, 0.7],
    }
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        (folder / name).write_text(json.dumps(processor))
    return folder
