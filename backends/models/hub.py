"""From a model's name to files on disk."""

from __future__ import annotations

from pathlib import Path

from backends.errors import StartupError, one_line

_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def locate(model: str, *, trust_remote_code: bool = False) -> Path:
    path = Path(model).expanduser()
    if path.exists():
        return path
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise StartupError(f"the model {model!r} does not exist")
    code = ["*.py"] if trust_remote_code else []
    return _download(model, [*_DESCRIPTIONS, *code, "model*.safetensors"], ["*/*"])


def _download(repository: str, wanted: list[str], unwanted: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:
        raise StartupError(
            f"the model {repository!r} is no local path, and the hub did not supply it "
            f"(a gated one needs HF_TOKEN): {one_line(error)[:300]}"
        ) from error
