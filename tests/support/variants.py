"""Copies of a model that differ in one file."""

import json
import shutil

from safetensors.torch import load_file, save_file


def edit_json(path, **changes):
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | changes))


def tune(folder):
    """Changes one weight, and no file's size."""
    path = folder / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(path).items()}
    weights["model.layers.1.mlp.up_proj.weight"][5, 5] *= 1.01
    save_file(weights, path, {"format": "pt"})


def _drop_a_merge(folder):
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    del tokenizer["model"]["merges"][-1]
    path.write_text(json.dumps(tokenizer))


def _extend_template(folder):
    path = folder / "chat_template.jinja"
    path.write_text(path.read_text() + "Well,")


def _editing(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


FILE_CHANGES = {
    "weights": tune,
    "config": _editing("config.json", rms_norm_eps=0.001),
    "merges": _drop_a_merge,
    "template": _extend_template,
    "special_tokens": _editing("tokenizer_config.json", bos_token="<|endoftext|>"),
    "temperature": _editing("generation_config.json", temperature=0.3, do_sample=True),
    "end_tokens": _editing("generation_config.json", eos_token_id=[2, 9]),
    "suppressed_tokens": _editing("generation_config.json", suppress_tokens=[9]),
    "reply_length": _editing("generation_config.json", max_new_tokens=30),
    "stop_strings": _editing("generation_config.json", stop_strings=["zzzzzz"]),
}
# As lines of a backend's table.
SETTING_CHANGES = {
    "sampling": "sampling = { temperature = 0.3 }",
    "variables": "default_chat_template_kwargs = { enable_thinking = false }",
    "system_prompt": 'system_prompt = "Be brief."',
    "logprobs": 'logprobs_mode = "processed_logprobs"',
    "cap": "max_tokens_cap = 30",
    "context": "max_model_len = 400",
    "clamping": "clamp_max_tokens = false",
    "truncation": 'truncation = "auto"',
    "arithmetic": 'dtype = "float32"',
}


def variant(model, folder, change):
    """Copies the model to `folder`, with one of the `FILE_CHANGES`."""
    shutil.copytree(model, folder)
    FILE_CHANGES[change](folder)
    return folder
