"""Small random models, and transformers as the oracle."""

import random
from unittest import mock

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# No size is a multiple of a vector or a panel, so every tail is exercised.
AWKWARD_SIZES = {
    "vocab_size": 333,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
}


def write_random_model(folder, family, *, dtype="bfloat16", shard="1GB", **settings):
    """Save a model, and return it in float32 with exactly the saved weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **AWKWARD_SIZES | settings)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # The default initialisation leaves biases at zero and attention flat, hiding faults.
            spread = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.2
            weight.normal_(1.0 if "norm" in name else 0.0, spread)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def reference_logprobs(model, ids):
    """[position, token], with keys and values rounded to float16 as our cache rounds them."""
    import torch

    attend = torch.nn.functional.scaled_dot_product_attention

    def rounded(queries, keys, values, **options):
        return attend(queries, keys.half().float(), values.half().float(), **options)

    with torch.inference_mode(), mock.patch(f"torch.nn.functional.{attend.__name__}", rounded):
        logits = model(torch.tensor([ids])).logits
    return logits[0].log_softmax(-1).numpy()


def random_ids(count, seed=0, below=333):
    return random.Random(seed).choices(range(3, below), k=count)
