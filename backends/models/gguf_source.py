"""Opens a GGUF file as a model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gguf import LlamaFileType, PoolingType, TokenType

from backends.contract.errors import StartupError
from backends.models.decision_settings import DecisionSettings
from backends.models.families import is_encoder
from backends.models.gguf_config import gguf_config, gguf_family
from backends.models.gguf_projector import with_best_projector, with_picture_tokens
from backends.models.ops import PoolingMode
from backends.models.retrieval import Dense, Retrieval
from backends.models.source import ModelSource
from backends.weights.gguf.checkpoint import GgufCheckpoint
from backends.weights.gguf.keys import DENSE_NAMES, Keys, TensorNames
from backends.weights.gguf.merged import unmerged
from backends.weights.gguf.ollama_layouts import in_llama_cpp_layout
from backends.weights.gguf.ollama_projectors import PROJECTOR_ARCHITECTURE
from backends.weights.gguf.reader import GgufFile, read_gguf
from backends.weights.gguf.tokenizer import gguf_tokenizer
from backends.weights.open_files import OpenFiles
from backends.weights.projector_files import ProjectorFiles

# A file names one EOS token, though many chat models have several. llama.cpp stops at these too.
_END_OF_TURN = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")
# These end a turn in some models, and are plain text or a mere separator in others.
_MAY_END_A_TURN = (
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "</s>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
)
_POOLINGS: dict[int, PoolingMode] = {
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "first",
    PoolingType.LAST: "last",
}
_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
    "sequence": "sampler_sequence",
}


def open_gguf(
    path: Path,
    *,
    with_tokenizer: bool,
    task: str,
    opened: OpenFiles,
    projectors: ProjectorFiles | None,
) -> ModelSource:
    """Read a file's metadata, and none of its weights. Without `projectors`, it takes only text."""
    stored = read_gguf(path, opened)
    if stored.metadata.get("general.architecture") == PROJECTOR_ARCHITECTURE:
        raise StartupError(f"{path} is a projector; name its model, and this file with --mmproj")
    file = unmerged(in_llama_cpp_layout(stored))
    source = replace(source_in(file, task=task), path=path)
    if projectors and (projectors.is_named or not source.retrieval):
        source = with_best_projector(source, file, stored, projectors, opened)
    if not with_tokenizer:
        return source
    if source.projector:
        file = with_picture_tokens(file, source.projector)
    _, layout = gguf_family(Keys(file))
    tokenizer = gguf_tokenizer(file, strips_after_special=layout.strips_after_special)
    return replace(source, tokenizer=tokenizer)


def source_in(file: GgufFile, *, task: str) -> ModelSource:
    """Return the language model in a file, without its tokenizer."""
    keys = Keys(file)
    config, layout = gguf_config(keys)
    generation_config = _generation_config(file)
    # Without the metadata, whose vocabulary would stay in memory for as long as this does.
    tensors = GgufFile(file.path, {}, file.tensors)
    names = TensorNames.of(keys, layout.renamed, layout.names_like)
    open_weights = partial(GgufCheckpoint, tensors, names, partial(layout.restore, config))
    retrieval = None
    if task != "generate":
        retrieval = _retrieval(keys, task, is_encoder(config))
    return ModelSource(
        file.path,
        config,
        generation_config,
        tokenizer=None,
        open_weights=open_weights,
        retrieval=retrieval,
        decisions=_decisions(keys),
        file_type=_FILE_TYPES.get(file.optional("general.file_type", int)),
    )


def _decisions(keys: Keys) -> DecisionSettings | None:
    if keys.optional("decision.type", object) is None:
        return None
    return DecisionSettings(obstacle="the decision settings in its GGUF file are not supported")


def _retrieval(keys: Keys, task: str, sees_ahead: bool) -> Retrieval | None:
    """Return how the file's model embeds or reranks, or None if it generates."""
    kind = keys.optional("pooling_type", int) or PoolingType.NONE
    if "cls.output.weight" in keys.file.tensors:
        return Retrieval("rerank", ("first" if sees_ahead else "last",))
    if kind == PoolingType.RANK or task == "rerank":
        raise StartupError(f"{keys.file.path} cannot rerank: it lacks the tensor cls.output.weight")
    if kind not in (PoolingType.NONE, *_POOLINGS):
        raise StartupError(f"{keys.file.path} has the unknown pooling_type {kind}")
    if kind == PoolingType.NONE and not sees_ahead and task != "embed":
        return None
    usual: PoolingMode = "mean" if sees_ahead else "last"
    # No key says whether to normalise; llama.cpp and Ollama always do.
    return Retrieval("embed", (_POOLINGS.get(kind, usual),), normalises=True, dense=_dense(keys))


def _dense(keys: Keys) -> tuple[Dense, ...]:
    """Return the linear layers that follow the pooling. No key gives them an activation."""
    tensors = keys.file.tensors
    names = [name for name in DENSE_NAMES if f"{name}.weight" in tensors]
    return tuple(Dense(name, tensors[f"{name}.weight"].shape[0]) for name in names)


def _end_tokens(file: GgufFile) -> list[int]:
    """Return the tokens that end a reply: those that keys name, and those known by their text."""
    named = [
        file.optional(f"tokenizer.ggml.{name}_token_id", int) for name in ("eos", "eot", "eom")
    ]
    ends = [token for token in named if token is not None]
    # Only Ollama writes this key.
    ends += file.optional("tokenizer.ggml.eos_token_ids", list) or []
    texts = file.optional("tokenizer.ggml.tokens", list) or []
    types = dict(enumerate(file.optional("tokenizer.ggml.token_type", list) or ()))
    template = file.optional("tokenizer.chat_template", str) or ""
    # gpt-oss ends each message of a turn with <|end|>, and the turn itself with <|return|>.
    separator = "<|end|>" if "<|return|>" in texts else None
    for token, text in enumerate(texts):
        if text in _END_OF_TURN:
            ends.append(token)
        elif text in _MAY_END_A_TURN and text != separator:
            is_marker = types.get(token) == TokenType.CONTROL or text in template
            if is_marker:
                ends.append(token)
    return ends


def _generation_config(file: GgufFile) -> dict[str, Any]:
    config = {name: file.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    config["suppress_tokens"] = file.optional("tokenizer.ggml.suppress_tokens", list)
    config["eos_token_id"] = _end_tokens(file)
    return {name: value for name, value in config.items() if value is not None}
