"""Gives a GGUF model the vision tower of a projector that fits it."""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gguf import TokenType

from backends.contract.errors import StartupError, one_line
from backends.models.projectors import LAYOUTS
from backends.models.projectors.layout import ProjectorLayout
from backends.models.source import ModelSource, Projector, why_no_decoders
from backends.weights.gguf.checkpoint import GgufCheckpoint
from backends.weights.gguf.keys import Keys
from backends.weights.gguf.ollama_projectors import as_projector, has_tower
from backends.weights.gguf.reader import GgufFile, read_gguf
from backends.weights.open_files import OpenFiles
from backends.weights.projector_files import ProjectorFiles, are_rivals

log = logging.getLogger("tidemill.model")

_TOKENS = "tokenizer.ggml.tokens"
_TOKEN_TYPES = "tokenizer.ggml.token_type"
_UNUSED_TOKEN = re.compile(r"<unused\d+>")


def with_best_projector(
    source: ModelSource, model: GgufFile, stored: GgufFile, files: ProjectorFiles, opened: OpenFiles
) -> ModelSource:
    """Add the projector that was named, or else the first that fits. Without one, text is served.

    `model` is the model's file in llama.cpp's layout, and `stored` is the same as it was read.
    """
    if files.is_named:
        return with_projector(source, model, read_gguf(files.paths[0], opened))
    readers: dict[Path, Callable[[], GgufFile]] = {}
    if has_tower(stored):
        readers[stored.path] = lambda: stored
    readers |= {path: partial(read_gguf, path, opened) for path in files.paths}
    causes: list[str] = []
    fitting = _fitting(source, model, readers, causes)
    path, best = next(fitting, (source.path, source))
    if best is source:
        if causes:
            log.warning("Serving text only: %s", "; ".join(causes))
        return source
    if rivals := [other for other in files.paths if are_rivals(source.path, path, other)]:
        others = {rival: readers[rival] for rival in rivals}
        for other, _ in _fitting(source, model, others, []):
            log.warning(
                "Serving text only: %s and %s both fit; name one with --mmproj", path, other
            )
            return source
    log.info("The vision tower is in %s", path)
    return best


def _fitting(
    source: ModelSource,
    model: GgufFile,
    readers: dict[Path, Callable[[], GgufFile]],
    causes: list[str],
) -> Iterator[tuple[Path, ModelSource]]:
    """Yield the model with each projector that fits, and note why the others do not."""
    for path, read in readers.items():
        try:
            yield path, with_projector(source, model, read())
        except StartupError as error:
            causes.append(one_line(error))


def with_projector(source: ModelSource, model: GgufFile, file: GgufFile) -> ModelSource:
    """Return the model with this projector's tower, or say why the two do not fit."""
    try:
        return _paired(source, model, as_projector(file))
    except (StartupError, ValueError, LookupError, TypeError, ArithmeticError) as error:
        cause = one_line(error)[:400].replace(str(file.path), "it")
        if isinstance(error, KeyError):
            cause = f"it lacks {cause}"
        raise StartupError(f"cannot use the projector in {file.path}: {cause}") from error


def _paired(source: ModelSource, model: GgufFile, file: GgufFile) -> ModelSource:
    if source.retrieval:
        raise StartupError("only a model that generates takes pictures")
    keys = Keys(file)
    model_keys = Keys(model)
    layout = _layout_of(keys)
    _check_fit(layout, keys, model_keys)
    if cause := why_no_decoders():
        raise StartupError(cause)
    token_ids = _token_ids(layout, model)
    text = copy.copy(source.config)
    layout.adjust_text(text, model_keys)
    settings = layout.settings(keys)
    settings |= {name: token_ids[token] for name, token in layout.placeholders.items()}
    config = _whole_config(layout.model_types[model_keys.architecture], text, settings)

    tensors = GgufFile(file.path, {}, layout.restore(config, file.tensors))
    open_weights = partial(GgufCheckpoint, tensors, layout, lambda name, tensor: tensor)
    projector = Projector(
        file.path, open_weights, layout.processor(keys), layout.markers, token_ids
    )
    paired = replace(source, config=config, projector=projector)
    # Building the graph checks every tensor.
    for features in paired.vision_tower.outputs.values():
        _check_width(features.width, model_keys)
    return paired


def _layout_of(keys: Keys) -> ProjectorLayout:
    # A file that also has an encoder for audio names a type for each.
    kind = keys.optional("vision.projector_type", str) or keys.optional("projector_type", str)
    known = {layout.projector_type: layout for layout in LAYOUTS}
    if kind not in known:
        raise StartupError(f"its type is {kind!r}, and these are supported: {', '.join(known)}")
    return known[kind]


def _check_fit(layout: ProjectorLayout, keys: Keys, model_keys: Keys) -> None:
    if model_keys.architecture not in layout.model_types:
        wanted = " or ".join(layout.model_types)
        raise StartupError(f"it is for a {wanted}, and the model is a {model_keys.architecture}")
    if projected := keys.optional("vision.projection_dim", int):
        _check_width(projected, model_keys)


def _check_width(projected: int, model_keys: Keys) -> None:
    width = model_keys.size("embedding_length")
    if projected != width:
        raise StartupError(f"it is for a model of width {projected}, and this one has {width}")


def _whole_config(model_type: str, text: Any, settings: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    is_tied = text.tie_word_embeddings
    try:
        config = AutoConfig.for_model(model_type, tie_word_embeddings=is_tied, **settings)
    except Exception as error:
        raise StartupError(f"its keys do not fit: {one_line(error)}") from error
    # Past the checks of transformers: one architecture may stand for several of its classes.
    vars(config)["text_config"] = text
    return config


def _token_ids(layout: ProjectorLayout, model: GgufFile) -> dict[str, int]:
    """Find the tokens of pictures. An unused token stands in for a placeholder that is missing.

    Converters drop Gemma 3's, since llama.cpp passes features without any token.
    """
    tokens = model.required(_TOKENS, list)
    ids = {}
    for token in (*layout.delimiters, *layout.placeholders.values()):
        if token in tokens:
            ids[token] = tokens.index(token)
            continue
        free = (index for index in reversed(range(len(tokens))) if index not in ids.values())
        unused = next((index for index in free if _UNUSED_TOKEN.fullmatch(tokens[index])), None)
        if unused is None or token in layout.delimiters:
            raise StartupError(f"the model's vocabulary lacks the token {token}")
        ids[token] = unused
    return ids


def with_picture_tokens(model: GgufFile, projector: Projector) -> GgufFile:
    """Make the tokens of pictures control tokens, so that a client who types one gets text."""
    tokens = list(model.required(_TOKENS, list))
    types = list(model.optional(_TOKEN_TYPES, list) or ())
    types += [TokenType.NORMAL] * (len(tokens) - len(types))
    for text, token in projector.token_ids.items():
        tokens[token] = text
        types[token] = TokenType.CONTROL
    return replace(model, metadata=model.metadata | {_TOKENS: tokens, _TOKEN_TYPES: types})
