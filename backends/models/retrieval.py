"""What a model's files say of how it pools. The layout is mostly sentence-transformers'."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from backends.contract.errors import StartupError
from backends.models.ops import PoolingMode
from backends.text.files import read_json
from backends.weights.weight_files import listed_modules

_MODES: dict[str, PoolingMode] = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
    "max": "max",
    "max_tokens": "max",
    "mean_sqrt_len_tokens": "root_mean",
    "weightedmean": "weighted_mean",
    "weightedmean_tokens": "weighted_mean",
}
# Older files have a flag for each mode. Their vectors lie side by side in this order.
_FLAGS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
# In the only order in which they may follow each other.
_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore")
# How the names of architectures end.
_TEXT_HEAD = "SequenceClassification"
_TOKEN_HEAD = "TokenClassification"
_OTHER_HEADS = ("QuestionAnswering", "MultipleChoice", "RewardModel")


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling. Its tensors' names start with its own."""

    name: str
    outputs: int
    has_bias: bool = False
    # The name of a class in `torch.nn`.
    activation: str = "Identity"
    has_residual: bool = False


@dataclass(frozen=True)
class Retrieval:
    """How a model pools. Its fields' names are hashed into the model's identity."""

    task: Literal["embed", "rerank", "classify", "token_classify"]
    pooling: tuple[PoolingMode, ...]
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
    # Whether the tokens of such a text are pooled too.
    pools_prompt: bool = True
    dense: tuple[Dense, ...] = ()

    def dimensions(self, hidden_size: int) -> int:
        """Return the length of an embedder's vectors."""
        return self.dense[-1].outputs if self.dense else hidden_size * len(self.pooling)


def read_retrieval(
    folder: Path, config: Any, tokenizer: Any, task: str, *, is_encoder: bool
) -> Retrieval | None:
    """Return how a model embeds, reranks or classifies, or None if it generates.

    `tokenizer` is transformers', or None.
    """
    listed = listed_modules(folder)
    modules = dict(listed)
    classifies = _has_head(config, _TEXT_HEAD)
    if task == "auto" and "Pooling" not in modules:
        task = _task_of_head(config)
    retrieves_by_default = bool(modules) or is_encoder or classifies
    if task in ("generate", "transcribe") or (task == "auto" and not retrieves_by_default):
        return None
    _check_modules([kind for kind, _ in listed])
    dense = tuple(_dense(folder, path) for kind, path in listed if kind == "Dense")
    if not getattr(config, "is_causal", True) and not is_encoder:
        raise StartupError("a language model with is_causal off is not supported")

    settings = read_json(folder / "config_sentence_transformers.json")
    embedder = _embedder(folder, settings, tokenizer, "mean" if is_encoder else "last")
    reranks_by_default = classifies or "LogitScore" in modules
    if task == "embed" or (task == "auto" and not reranks_by_default):
        if "Pooling" in modules:
            pooling = read_json(folder / modules["Pooling"] / "config.json")
            pools_prompt = pooling.get("include_prompt") is not False
            embedder = replace(embedder, pooling=_pooling_modes(pooling), pools_prompt=pools_prompt)
        return replace(embedder, normalises="Normalize" in modules, dense=dense)
    if dense:
        raise StartupError("a model with Dense modules can only embed")
    if task == "token_classify":
        _require_head(config, _TOKEN_HEAD, task)
        return replace(embedder, task="token_classify", pooling=("each",))
    position: PoolingMode = "first" if is_encoder else "last"
    if task == "classify":
        _require_head(config, _TEXT_HEAD, task)
        return replace(embedder, task="classify", pooling=(position,))

    if classifies and config.num_labels != 1:
        raise StartupError(f"a reranker gives one score, and this model {config.num_labels}")
    scoring = {}
    if "LogitScore" in modules:
        scoring = read_json(folder / modules["LogitScore"] / "config.json")
    return replace(
        embedder,
        task="rerank",
        pooling=(position,),
        applies_sigmoid=_applies_sigmoid(config, settings),
        answers=() if classifies or is_encoder else _answers(scoring, tokenizer),
    )


def _has_head(config: Any, *endings: str) -> bool:
    return any(name.endswith(endings) for name in config.architectures or ())


def _task_of_head(config: Any) -> str:
    """Return the task that a model's head settles, or "auto". One with a single label reranks."""
    if _has_head(config, *_OTHER_HEADS):
        raise StartupError(
            f"the head of {config.architectures[0]} is not supported; "
            "--task embed serves the model without it"
        )
    if _has_head(config, _TOKEN_HEAD):
        return "token_classify"
    return "classify" if _has_head(config, _TEXT_HEAD) and config.num_labels > 1 else "auto"


def _require_head(config: Any, ending: str, task: str) -> None:
    if not _has_head(config, ending):
        raise StartupError(f"task is {task}, but the model's architecture is not For{ending}")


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
        (pooling,),
        longest=input_settings.get("max_seq_length") or tokenizer_limit,
        lowercases=bool(input_settings.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(settings.get("default_prompt_name"), ""),
    )


def _check_modules(kinds: list[str]) -> None:
    for kind in kinds:
        if kind not in _MODULES:
            raise StartupError(f"the model's modules.json has {kind}, which is not supported")
    if kinds != sorted(kinds, key=_MODULES.index):
        raise StartupError(f"modules in the order {', '.join(kinds)} are not supported")


def _pooling_modes(pooling: Mapping[str, Any]) -> tuple[PoolingMode, ...]:
    flags = [flag for flag in _FLAGS if pooling.get(f"pooling_mode_{flag}")]
    given = pooling.get("pooling_mode") or flags or "mean"
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) and name in _MODES for name in names):
        raise StartupError(f"the pooling {given} is not one of {', '.join(_MODES)}")
    return tuple(_MODES[name] for name in names)


def _dense(folder: Path, name: str) -> Dense:
    path = folder / name / "config.json"
    config = read_json(path)
    if not isinstance(config.get("out_features"), int):
        raise StartupError(f"{path} must give out_features")
    ends = {config.get(f"module_{end}_name") for end in ("input", "output")}
    if not ends <= {None, "sentence_embedding"}:
        raise StartupError(f"{path} describes a layer for single tokens, which is not supported")
    return Dense(
        name,
        config["out_features"],
        has_bias=bool(config.get("bias", True)),
        activation=str(config.get("activation_function", "Tanh")).rpartition(".")[2],
        has_residual=bool(config.get("use_residual")),
    )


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
