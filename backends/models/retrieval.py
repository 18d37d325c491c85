"""What a model's files say of how it embeds or reranks. The layout is sentence-transformers'."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from backends.contract.errors import StartupError
from backends.models.ops import PoolingMode
from backends.text.files import read_json
from backends.weights.hub import module_folders

_MODES: dict[str, PoolingMode] = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
}
_MODULES = {"Transformer", "Pooling", "Normalize", "LogitScore"}


@dataclass(frozen=True)
class Retrieval:
    """How a model embeds or reranks. Its fields' names are hashed into the model's identity."""

    task: Literal["embed", "rerank"]
    pooling: PoolingMode
    normalises: bool = False
    applies_sigmoid: bool = True
    # A language model that reranks scores the first of these tokens against the second, if any.
    answers: tuple[int, ...] = ()
    # The most tokens of an input, where the files set a limit of their own.
    longest: int | None = None
    lowercases: bool = False
    # Texts that go before an input, by name.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""


def read_retrieval(
    folder: Path, config: Any, tokenizer: Any, task: str, *, is_bidirectional: bool
) -> Retrieval | None:
    """Return how a model embeds or reranks, or None if it generates.

    `tokenizer` is transformers', or None.
    """
    modules = module_folders(folder)
    is_encoder = is_bidirectional and not config.is_decoder
    classifies = any(name.endswith("SequenceClassification") for name in config.architectures or ())
    retrieves_by_default = bool(modules) or is_encoder or classifies
    if task == "generate" or (task == "auto" and not retrieves_by_default):
        return None
    unknown = modules.keys() - _MODULES
    if unknown:
        raise StartupError(f"the model's modules.json has {min(unknown)}, which is not supported")
    if not getattr(config, "is_causal", True) and not is_encoder:
        raise StartupError("a language model with is_causal off is not supported")

    settings = read_json(folder / "config_sentence_transformers.json")
    embedder = _embedder(folder, settings, tokenizer, "mean" if is_encoder else "last")
    reranks_by_default = classifies or "LogitScore" in modules
    if task == "embed" or (task == "auto" and not reranks_by_default):
        if "Pooling" in modules:
            pooling = read_json(folder / modules["Pooling"] / "config.json")
            embedder = replace(embedder, pooling=_pooling_mode(pooling, embedder.prompts))
        return replace(embedder, normalises="Normalize" in modules)

    if classifies and config.num_labels != 1:
        raise StartupError(f"a reranker gives one score, and this model {config.num_labels}")
    scoring = {}
    if "LogitScore" in modules:
        scoring = read_json(folder / modules["LogitScore"] / "config.json")
    return replace(
        embedder,
        task="rerank",
        pooling="first" if is_encoder else "last",
        applies_sigmoid=_applies_sigmoid(config, settings),
        answers=() if classifies or is_encoder else _answers(scoring, tokenizer),
    )


def _embedder(
    folder: Path, settings: Mapping[str, Any], tokenizer: Any, pooling: PoolingMode
) -> Retrieval:
    """Return an embedder with the files' settings for inputs, which rerankers have too."""
    input_settings = read_json(folder / "sentence_bert_config.json")
    tokenizer_limit = tokenizer.model_max_length if tokenizer else None
    stored_prompts = settings.get("prompts") or {}
    prompts = {name: text or "" for name, text in stored_prompts.items()}
    return Retrieval(
        "embed",
        pooling,
        longest=input_settings.get("max_seq_length") or tokenizer_limit,
        lowercases=bool(input_settings.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(settings.get("default_prompt_name"), ""),
    )


def _pooling_mode(pooling: Mapping[str, Any], prompts: Mapping[str, str]) -> PoolingMode:
    given = pooling.get("pooling_mode")
    if not given:
        # Older files have a flag for each mode.
        flags = [key for key, value in pooling.items() if value is True and key != "include_prompt"]
        given = [flag.removeprefix("pooling_mode_") for flag in flags] or ["mean"]
    modes = [given] if isinstance(given, str) else given
    if len(modes) > 1 or modes[0] not in _MODES:
        raise StartupError(f"the pooling {given} is not supported; mean, cls and lasttoken are")
    if any(prompts.values()) and pooling.get("include_prompt") is False:
        raise StartupError("pooling that leaves the prompt out is not supported")
    return _MODES[modes[0]]


def _applies_sigmoid(config: Any, settings: Mapping[str, Any]) -> bool:
    """Read the score's activation, which sentence-transformers has kept in three places."""
    in_config = getattr(config, "sentence_transformers", None) or {}
    class_path = (
        settings.get("activation_fn")
        or in_config.get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "Sigmoid"
    )
    name = str(class_path).rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise StartupError(f"the score's activation {name} is not supported")
    return name == "Sigmoid"


def _answers(scoring: Mapping[str, Any], tokenizer: Any) -> tuple[int, ...]:
    """Return the token for "yes" and any token for "no" of a language model that reranks."""
    if scoring:
        given = scoring.get("true_token_id"), scoring.get("false_token_id")
        return tuple(token for token in given if token is not None)
    vocabulary = tokenizer.get_vocab() if tokenizer else {}
    if "yes" not in vocabulary or "no" not in vocabulary:
        raise StartupError('a language model that reranks needs the tokens "yes" and "no"')
    return vocabulary["yes"], vocabulary["no"]
