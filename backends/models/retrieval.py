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
    **dict.fromkeys(("cls", "cls_token"), "first"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    "lasttoken": "last",
}
_MODULES = {"Transformer", "Pooling", "Normalize", "LogitScore"}


@dataclass(frozen=True)
class Retrieval:
    task: Literal["embed", "rerank"]
    pooling: PoolingMode
    normalises: bool = False
    # Whether a score goes through a sigmoid.
    applies_sigmoid: bool = True
    # A language model that reranks scores the first of these tokens against the second, if any.
    answers: tuple[int, ...] = ()
    longest: int | None = None
    lowercases: bool = False
    # Texts that go before an input, by name.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""


def read_retrieval(
    folder: Path, config: Any, tokenizer: Any, task: str, *, is_bidirectional: bool
) -> Retrieval | None:
    """None for a model that generates. `tokenizer` is transformers', or None."""
    modules = module_folders(folder)
    is_encoder = is_bidirectional and not config.is_decoder
    classifies = any(name.endswith("SequenceClassification") for name in config.architectures or ())
    if task == "generate" or not (modules or is_encoder or classifies or task != "auto"):
        return None
    if unknown := modules.keys() - _MODULES:
        raise StartupError(f"the model's modules.json has {min(unknown)}, which is not supported")
    if not getattr(config, "is_causal", True) and not is_encoder:
        raise StartupError("a language model with is_causal off is not supported")
    settings = read_json(folder / "config_sentence_transformers.json")
    own = read_json(folder / "sentence_bert_config.json")
    prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    found = Retrieval(
        "embed",
        "mean" if is_encoder else "last",
        normalises="Normalize" in modules,
        longest=own.get("max_seq_length") or (tokenizer.model_max_length if tokenizer else None),
        lowercases=bool(own.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(settings.get("default_prompt_name"), ""),
    )
    if not (classifies or "LogitScore" in modules or task == "rerank") or task == "embed":
        pooling = read_json(folder / modules.get("Pooling", "") / "config.json")
        return replace(found, pooling=_mode(pooling, found)) if "Pooling" in modules else found
    if classifies and config.num_labels != 1:
        raise StartupError(f"a reranker gives one score, and this model {config.num_labels}")
    scoring = (
        read_json(folder / modules["LogitScore"] / "config.json") if "LogitScore" in modules else {}
    )
    return replace(
        found,
        task="rerank",
        pooling="first" if is_encoder else "last",
        normalises=False,
        applies_sigmoid=_applies_sigmoid(config, settings),
        answers=() if classifies or is_encoder else _answers(scoring, tokenizer),
    )


def _mode(pooling: Mapping[str, Any], found: Retrieval) -> PoolingMode:
    flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True]
    given = pooling.get("pooling_mode") or [each for each in flags if each != "include_prompt"]
    first, *more = [given] if isinstance(given, str) else given or ["mean"]
    if more or first not in _MODES:
        raise StartupError(f"the pooling {given} is not supported; mean, cls and lasttoken are")
    if any(found.prompts.values()) and pooling.get("include_prompt") is False:
        raise StartupError("pooling that leaves the prompt out is not supported")
    return _MODES[first]


def _applies_sigmoid(config: Any, settings: Mapping[str, Any]) -> bool:
    names = (
        settings.get("activation_fn"),
        (getattr(config, "sentence_transformers", None) or {}).get("activation_fn"),
        getattr(config, "sbert_ce_default_activation_function", None),
    )
    name = str(next(filter(None, names), "Sigmoid")).rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise StartupError(f"the score's activation {name} is not supported")
    return name == "Sigmoid"


def _answers(scoring: Mapping[str, Any], tokenizer: Any) -> tuple[int, ...]:
    if scoring:
        given = scoring.get("true_token_id"), scoring.get("false_token_id")
        return tuple(each for each in given if each is not None)
    vocabulary = tokenizer.get_vocab() if tokenizer else {}
    if not vocabulary.keys() >= {"yes", "no"}:
        raise StartupError('a language model that reranks needs the tokens "yes" and "no"')
    return vocabulary["yes"], vocabulary["no"]
