"""Small random models that embed, rerank or classify."""

import json

from tests.support.models import AWKWARD_SIZES, perturb

FOLDER_OF = {
    "Pooling": "1_Pooling",
    "Normalize": "2_Normalize",
    "LogitScore": "1_LogitScore",
    "Dense": "2_Dense",
}

# Settings of small encoders that use all that their families can do.
_TWO_WAY_WINDOW = {"num_hidden_layers": 3, "pad_token_id": None}
ENCODER_SETTINGS = {
    "distilbert": {"hidden_dim": 100},
    "modernbert": _TWO_WAY_WINDOW | {"local_attention": 14, "cls_token_id": 1, "sep_token_id": 2},
    "gemma3_text": _TWO_WAY_WINDOW
    | {"use_bidirectional_attention": True, "sliding_window": 14, "sliding_window_pattern": 2},
}


def describe(folder, settings=None, **modules):
    """Writes sentence-transformers' files. Each module comes with its config."""
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for name, config in modules.items():
        listed.append({"type": f"sentence_transformers.models.{name}", "path": FOLDER_OF[name]})
        (folder / FOLDER_OF[name]).mkdir(exist_ok=True)
        (folder / FOLDER_OF[name] / "config.json").write_text(json.dumps(config), "utf-8-sig")
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings or {}))


def write_model(folder, kind, family, **settings):
    import torch
    from transformers import AutoConfig

    torch.manual_seed(0)
    usual = ENCODER_SETTINGS.get(family, {})
    config = AutoConfig.for_model(family, **AWKWARD_SIZES | {"head_dim": 12} | usual | settings)
    model = perturb(kind.from_config(config)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += name.endswith("LayerNorm.weight")
    model.save_pretrained(folder)
    return model
