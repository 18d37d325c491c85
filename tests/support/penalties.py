"""llama.cpp's penalties, written out in NumPy."""

import numpy as np


def penalised(logits, recent, repeat_penalty, frequency_penalty=0, presence_penalty=0):
    counts = np.bincount(np.array(recent, int), minlength=len(logits))
    scaled = np.where(logits > 0, logits / repeat_penalty, logits * repeat_penalty)
    return np.where(counts > 0, scaled - counts * frequency_penalty - presence_penalty, logits)


def reference_logits(folder, ids):
    """From transformers. A logprob would not do, since the penalty depends on a logit's sign."""
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return reference(torch.tensor([ids])).logits[0].numpy()
