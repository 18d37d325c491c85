"""Opens a GGUF file as a model."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from backends.models.gguf_config import gguf_config
from backends.models.source import ModelSource
from backends.weights.gguf.checkpoint import GgufCheckpoint
from backends.weights.gguf.keys import Keys
from backends.weights.gguf.reader import GgufFile, read_gguf
from backends.weights.gguf.tokenizer import gguf_tokenizer

# A file names one EOS token, though many chat models have several. llama.cpp stops at these too.
_END_OF_TURN = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def open_gguf(path: Path, *, with_tokenizer: bool) -> ModelSource:
    file = read_gguf(path)
    config, layout = gguf_config(keys := Keys(file))
    # Without the metadata, whose vocabulary would stay in memory for as long as this does.
    tensors = GgufFile(file.path, {}, file.tensors)
    return ModelSource(
        path,
        config,
        _generation_config(file),
        gguf_tokenizer(file) if with_tokenizer else None,
        partial(GgufCheckpoint, tensors, keys.names, partial(layout.restore, config)),
    )


def _generation_config(file: GgufFile) -> dict[str, Any]:
    named = (
        file.optional(f"tokenizer.ggml.{name}_token_id", int) for name in ("eos", "eot", "eom")
    )
    tokens = enumerate(file.optional("tokenizer.ggml.tokens", list) or ())
    ends = [token for token in named if token is not None]
    ends += [token for token, text in tokens if text in _END_OF_TURN]
    given = {ours: file.metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    return {"eos_token_id": ends} | {
        key: value for key, value in given.items() if value is not None
    }
