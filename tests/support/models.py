"""Small random models, and transformers as the oracle."""

import copy
import json
import random
import sys
from unittest import mock

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Tests assert on its words, template and token counts, which a push to its main could change.
SMOL_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
PINNED_SMOL = (SMOL, "--revision", SMOL_COMMIT)
# The served name of a stand-in that needs no download.
QUICK = "stand-in/quick"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENTITIES = "dslim/bert-base-NER"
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
    config = AutoConfig.for_model(family, **copy.deepcopy(AWKWARD_SIZES | settings))
    perturb(AutoModelForCausalLM.from_config(config)).to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size=shard
    )
    # The fused attention would leave a cap out.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=attention
    )


def rewrite(folder, change, **config):
    """Add the tensors that `change` returns, given the saved ones, and these keys of the config."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    tensors.update(change(tensors))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def perturb(model):
    import torch

    with torch.no_grad():
        for name, weight in model.named_parameters():
            # The default initialisation leaves biases at zero and attention flat, hiding faults.
            spread = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.2
            is_factor = "norm" in name or name.endswith("scale")
            # Some families add one to a norm's weight, and start it at zero.
            mean = float(weight.mean()) if is_factor else -2.0 if name.endswith("A_log") else 0.0
            weight.normal_(mean, spread)
        for module in model.modules():
            # Gemma 4 leaves the scale of its scores to this norm. Without one, a key's last bit
            # moves transformers' own logprobs by 0.01.
            if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
                module.q_norm.weight *= module.head_dim**-0.5
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.6, 1.2)
            elif name.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(0, 0.2)
    return model


def reference_logprobs(model, ids):
    """[position, token], with attention rounded as the CPU's is."""
    import torch

    from tests.support.cpu_attention import attend, attend_to_latent

    expanded = []

    def fused(queries, keys, values, attn_mask=None, scale=None, **_):
        seen = torch.ones(len(ids), len(ids)).tril().bool() if attn_mask is None else attn_mask
        hidden = torch.where(seen, 0.0, -torch.inf)
        if expanded:
            return attend_to_latent(queries, keys, *expanded.pop(), scale, hidden)
        return attend(queries, keys, values, scale or queries.shape[-1] ** -0.5, hidden)

    def eager(module, queries, keys, values, mask, scaling, softcap=None, **_):
        sinks = getattr(module, "sinks", None)
        output = attend(queries, keys, values, scaling, mask, sinks, softcap)
        return output.transpose(1, 2).contiguous(), None

    for name, module in model.named_modules():
        if name.endswith("kv_b_proj"):
            module.register_forward_hook(lambda own, given, _: expanded.append((own, *given)))

    functional, family = torch.nn.functional, sys.modules[type(model.get_decoder()).__module__]
    with (
        torch.inference_mode(),
        mock.patch.object(functional, "scaled_dot_product_attention", fused),
        mock.patch.object(family, "eager_attention_forward", eager),
    ):
        logits = model(torch.tensor([ids])).logits
    return logits[0].log_softmax(-1).numpy()


def random_ids(count, seed=0, below=333):
    return random.Random(seed).choices(range(3, below), k=count)
