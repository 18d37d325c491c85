"""Sorts an adapter's tensors by what they change in its base."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError
from backends.weights.formats import FLOAT_FORMATS
from backends.weights.lora import WEIGHTS
from backends.weights.lora.experts import DOWN, GATE_UP, UP, ExpertUpdates, StackFactors
from backends.weights.lora.names import LM_HEAD, is_embedding, plain_name
from backends.weights.lora.settings import read_settings
from backends.weights.lora.tokens import TokenRows
from backends.weights.lora.update import Update, in_floats
from backends.weights.open_files import OpenFiles
from backends.weights.safetensors import tensors_in
from backends.weights.tensors import StoredTensor

# A model that is being trained has the adapter's name, "default", in those of its parameters.
_FACTOR = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?"
)
_TOKEN_ROWS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta")
# With a resized vocabulary, PEFT saves both sides of a module in `modules_to_save` once more.
_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
_FROZEN = re.compile(r"\.(base_layer|original_module)\.")
# PEFT wraps a module once for each of its parameters that is a target.
_NESTING = ".base_layer"
_FACTORS_KEPT = 4


class Adapter:
    """What an adapter changes, by `plain_name`. `names` has every tensor that it changes."""

    def __init__(
        self, settings: Mapping[str, Any], tensors: Mapping[str, StoredTensor], folder: Path | None
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.whole: dict[str, StoredTensor] = {}
        self.updates: dict[str, Update] = {}
        self.token_rows: dict[str, TokenRows] = {}
        # By the name of the module, which ends in `experts`.
        self.experts: dict[str, ExpertUpdates] = {}
        # The embedding as it was before training, but with any added tokens.
        self._frozen_embedding: StoredTensor | None = None
        # The number of its rows, once `adjust` has seen the base, if the adapter changes it.
        self._vocabulary: int | None = None
        self._read_factor = lru_cache(_FACTORS_KEPT)(StoredTensor.floats)
        factors = defaultdict[str, dict[str, StoredTensor]](dict)
        for name, tensor in tensors.items():
            if tensor.format not in FLOAT_FORMATS:
                raise StartupError(f"the adapter's {name} is stored as {tensor.format}")
            if match := _FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = tensor
            elif match := _TOKEN_ROWS.fullmatch(name):
                self._add_token_rows(match[1], tensor)
            else:
                self._add_whole(name, tensor)
        self._add_factors(factors)

    @property
    def names(self) -> set[str]:
        stacks = {f"{name}.{stack}" for name, each in self.experts.items() for stack in each.stacks}
        return {*self.whole, *self.updates, *self.token_rows, *stacks}

    def adjust(self, config: Any) -> None:
        """Change the base's config for added tokens, and give a tied head what it has of its own.

        The head is then a matrix apart, which starts as the base's embedding.
        """
        text = config.get_text_config()
        embedding = min(filter(is_embedding, self.names), default=None)
        is_text_tied = getattr(text, "tie_word_embeddings", False)
        is_tied = getattr(config, "tie_word_embeddings", is_text_tied)
        if embedding:
            size = self._vocabulary_size(embedding, text.vocab_size)
            if is_tied:
                self._follow_in_head(embedding, is_resized=size != text.vocab_size)
            text.vocab_size = self._vocabulary = size
        if embedding or LM_HEAD in self.names:
            config.tie_word_embeddings = text.tie_word_embeddings = False

    def applied(self, name: str, base: StoredTensor) -> StoredTensor:
        """Return one of the base's tensors as the adapter changes it, but for `experts`."""
        base = self.whole.get(name, base)
        if rows := self.token_rows.get(name):
            base = rows.merged(name, in_floats(base))
        if name == LM_HEAD and self._vocabulary not in (None, base.shape[0]):
            raise StartupError(
                f"the adapter's embedding has {self._vocabulary} tokens, and its head "
                f"{base.shape[0]}; train it with lm_head in modules_to_save"
            )
        update = self.updates.get(name)
        if update is None:
            return base
        shape = (update.left.shape[0], update.right.shape[1])
        if shape != base.shape:
            raise StartupError(f"the adapter's {name} is {shape}, and its base's {base.shape}")
        return update.merged(in_floats(base))

    def require(self, names: set[str]) -> None:
        """Refuse an adapter that changes any tensor but these."""
        if unknown := self.names - names:
            raise StartupError(f"the adapter changes {min(unknown)}, which its base does not have")

    def _vocabulary_size(self, embedding: str, base_size: int) -> int:
        if whole := self.whole.get(embedding):
            return whole.shape[0]
        if rows := self.token_rows.get(embedding):
            return max(base_size, max(rows.ids) + 1)
        return base_size

    def _follow_in_head(self, embedding: str, is_resized: bool) -> None:
        """Give a tied head the tensors that PEFT shares with it, and so saves only once."""
        if rows := self.token_rows.get(embedding):
            self.token_rows.setdefault(LM_HEAD, rows)
        if is_resized and self._frozen_embedding:
            self.whole.setdefault(LM_HEAD, self._frozen_embedding)

    def _add_whole(self, name: str, tensor: StoredTensor) -> None:
        plain = plain_name(_COPY.sub(".", name).replace(".token_adapter.", "."))
        if is_embedding(plain) and _FROZEN.search(name):
            self._frozen_embedding = tensor
        if ".original_module." in name:
            # Only a disabled adapter uses it.
            return
        if _COPY.search(name):
            self.whole.setdefault(plain, tensor)
        else:
            self.whole[plain] = tensor

    def _add_token_rows(self, module: str, rows: StoredTensor) -> None:
        name = plain_name(f"{module}.weight")
        ids = self.settings.get("trainable_token_indices")
        if isinstance(ids, Mapping):
            own = [each for target, each in ids.items() if _is_named(module, target)]
            # A tied head is not listed, and has the embedding's.
            shared = [
                each for key, each in ids.items() if is_embedding(plain_name(f"{key}.weight"))
            ]
            ids = next(iter(own or shared), None)
        are_ids = isinstance(ids, list) and all(type(each) is int and each >= 0 for each in ids)
        if not (ids and are_ids and rows.shape[:-1] == (len(ids),)):
            raise StartupError(f"trainable_token_indices does not fit the adapter's rows of {name}")
        self.token_rows[name] = TokenRows(ids, rows)

    def _add_factors(self, factors: Mapping[str, Mapping[str, StoredTensor]]) -> None:
        of_experts = defaultdict[str, list[Mapping[str, StoredTensor]]](list)
        # The innermost wrapper has the longest name, and the module's first parameter.
        for wrapper in sorted(factors, key=len, reverse=True):
            module = wrapper.replace(_NESTING, "")
            name = plain_name(f"{module}.weight")
            if module.endswith(".experts"):
                of_experts[module].append(factors[wrapper])
            elif name in self.updates:
                raise StartupError(f"the adapter has several updates of {module}")
            else:
                self.updates[name] = self._update(module, factors[wrapper])
        for module, wrappers in of_experts.items():
            self.experts[plain_name(module)] = self._expert_updates(module, wrappers)

    def _update(self, module: str, parts: Mapping[str, StoredTensor]) -> Update:
        down, up = _pair(module, parts)
        lengths = parts.get("magnitude_vector")
        weight = f"{module}.weight"
        scale = self._scale(weight if self._is_target(weight) else module, down.shape[0])
        update = Update(up, down, scale, lengths)
        if "embedding_A" not in parts and not self.settings.get("fan_in_fan_out"):
            return update
        if lengths:
            raise StartupError(f"DoRA is supported for linear layers, and not for {module}")
        return update.transposed()

    def _expert_updates(
        self, module: str, wrappers: list[Mapping[str, StoredTensor]]
    ) -> ExpertUpdates:
        # The tensors' names do not say which parameter they are for.
        first = GATE_UP if self._is_target(f"{module}.{GATE_UP}") else UP
        targets = [stack for stack in (first, DOWN) if self._is_target(f"{module}.{stack}")]
        if len(targets) != len(wrappers):
            raise StartupError(
                f"target_parameters must name just those of {GATE_UP}, {UP} and {DOWN} "
                f"that the adapter changes in {module}"
            )
        stacks = {}
        for stack, parts in zip(targets, wrappers, strict=True):
            name = f"{module}.{stack}"
            down, up = _pair(name, parts)
            rank = self._setting(name, "rank_pattern", "r")
            if type(rank) is not int or rank < 1 or down.shape[0] % rank or len(parts) != 2:
                raise StartupError(f"the adapter's factors of {name} do not have the rank {rank}")
            stacks[stack] = StackFactors(down, up, rank, self._scale(name, rank), self._read_factor)
        version = str(self.settings.get("peft_version") or "")
        return ExpertUpdates(plain_name(module), stacks, version)

    def _is_target(self, parameter: str) -> bool:
        targets = self.settings.get("target_parameters") or ()
        return any(_is_named(parameter, target) for target in targets)

    def _scale(self, name: str, rank: int) -> float:
        alpha: float = self._setting(name, "alpha_pattern", "lora_alpha")
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _setting(self, name: str, patterns: str, usual: str) -> Any:
        """Return the rank or the alpha of a target. Both are 8 unless they are set."""
        # PEFT's patterns do not see the prefix base_model.model.
        name = name.split(".", 2)[-1]
        for pattern, value in (self.settings.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        return self.settings.get(usual, 8)


def _is_named(name: str, target: str) -> bool:
    return name.endswith(f".{target}")


def _pair(module: str, parts: Mapping[str, StoredTensor]) -> tuple[StoredTensor, StoredTensor]:
    """Return the factors A and B."""
    down = parts.get("embedding_A") or parts.get("A")
    up = parts.get("embedding_B") or parts.get("B")
    if not (down and up and len(down.shape) == 2 and up.shape[1:] == down.shape[:1]):
        raise StartupError(f"the adapter's factors of {module} do not make a matrix")
    return down, up


def open_adapter(folder: Path, opened: OpenFiles) -> Adapter:
    """Open a folder that PEFT has saved. Its tensors are read later."""
    settings = read_settings(folder)
    return Adapter(settings, tensors_in(opened.at(folder / WEIGHTS)), folder)
