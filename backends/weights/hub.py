"""From a model's name to files on disk."""

from __future__ import annotations

import re
from pathlib import Path

from backends.contract.errors import StartupError, one_line

_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def locate(model: str, *, trust_remote_code: bool = False) -> Path:
    """A folder in transformers' layout, or a GGUF file."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or model.lower().endswith(".gguf"):
        raise StartupError(f"the model {model!r} does not exist")
    repository, _, quantisation = model.partition(":")
    if quantisation:
        return _locate_gguf(repository, quantisation)
    code = ["*.py"] if trust_remote_code else []
    folder = _download(model, [*_DESCRIPTIONS, *code, "model*.safetensors"], ["*/*"])
    if not (folder / "config.json").exists():
        raise StartupError(f"{model} has no config.json; for GGUF, name a type: {model}:Q4_K_M")
    if not any(folder.glob("model*.safetensors")):
        return _download(model, ["pytorch_model*.bin"], ["*/*"])
    return folder


def _locate_gguf(repository: str, quantisation: str) -> Path:
    if not re.fullmatch(r"[\w.-]+", quantisation):
        raise StartupError(f"{quantisation!r} is not a GGUF type such as Q4_K_M")
    any_case = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in quantisation)
    # The separator keeps F16 from matching BF16, and the ending keeps Q4_K from matching Q4_K_M.
    patterns = [f"*[-._]{any_case}.gguf", f"*[-._]{any_case}-?????-of-?????.gguf"]
    folder = _download(repository, patterns, ["*mmproj*"])
    found = (path for pattern in patterns for path in folder.rglob(pattern))
    models = [path for path in found if "mmproj" not in path.name]
    if not models:
        raise StartupError(f"{repository} has no GGUF file of the type {quantisation}")
    return min(models, key=lambda path: (len(path.name), path.name))


def _download(repository: str, wanted: list[str], unwanted: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:
        raise StartupError(
            f"the model {repository!r} is no local path, and the hub did not supply it "
            f"(a gated one needs HF_TOKEN): {one_line(error)[:300]}"
        ) from error
