"""Lays a model from safetensors out as a quantised GGUF file. Nothing is read or written yet."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, LlamaFileType

from backends.contract.errors import StartupError
from backends.models.families import MODEL_TYPES, family_of
from backends.models.family import GgufLayout, GgufSaving, text_config
from backends.models.gguf_projector import with_projector
from backends.models.gguf_source import source_in
from backends.models.graph_comparison import first_difference
from backends.models.projector_export import as_mmproj, check_statement, projector_layout
from backends.models.source import ModelSource, quantization_settings
from backends.models.weights import Weights
from backends.weights.checkpoint import RecordingCheckpoint
from backends.weights.gguf.keys import Keys, TensorNames
from backends.weights.gguf.reader import GgufFile
from backends.weights.gguf.vocabulary import vocabulary_keys
from backends.weights.packed_integers import is_packed
from backends.weights.projector_files import projector_name
from backends.weights.quantising import Quantiser
from backends.weights.tensors import StoredTensor

# What a vision model puts before its language model's names.
_BODY = re.compile(r"^(model\.language_model|language_model\.model|model\.text_model)\.")
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p"}
# The layout of GGUF files has another order of value heads, and the tensors follow it.
_MAY_DIFFER = ("tiled",)


@dataclass(frozen=True)
class GgufPair:
    """The files for a model."""

    model: GgufFile
    projector: GgufFile | None = None
    # Why a model that has a vision tower gets no projector.
    text_only_cause: str | None = None


def as_gguf_pair(source: ModelSource, mix: str, path: Path) -> GgufPair:
    """Return the file for a model, with an mmproj file beside it if the model sees."""
    if getattr(source.config, "vision_config", None) is None:
        return GgufPair(as_gguf(source, mix, path))
    try:
        return _seeing_pair(source, mix, path)
    except StartupError as error:
        return GgufPair(as_gguf(source, mix, path), text_only_cause=str(error))


def as_gguf(source: ModelSource, mix: str, path: Path) -> GgufFile:
    """Return the file for a model, or refuse one of which the file would say something else."""
    file = _model_file(source, mix, path, {})
    _check_decoder(source, source_in(file, task="generate"))
    return file


def _seeing_pair(source: ModelSource, mix: str, path: Path) -> GgufPair:
    if source.vision is None:
        raise StartupError("the model is served for text only")
    layout = projector_layout(source)
    projector = as_mmproj(source, layout, path.with_name(projector_name(path.name)))
    model = _model_file(source, mix, path, layout.model_keys(source.config))
    stated = with_projector(source_in(model, task="generate"), model, projector)
    _check_decoder(source, stated)
    check_statement(source, stated)
    return GgufPair(model, projector)


def _check_decoder(source: ModelSource, stated: ModelSource) -> None:
    if difference := first_difference(source.decoder, stated.decoder, _MAY_DIFFER):
        raise StartupError(f"a GGUF file cannot state this model's {difference}")


def _model_file(source: ModelSource, mix: str, path: Path, more_keys: dict[str, Any]) -> GgufFile:
    config = text_config(source.config)
    layout, saving = _layout_of(config.model_type)
    if is_packed(quantization_settings(source.config)):
        raise StartupError(
            "its weights are integers already; quantise the model that they came from"
        )
    assert source.tokenizer is not None
    keys = saving.keys(config) | more_keys
    if source.draft_head:
        keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    metadata = _general_keys(source, layout.architecture, mix)
    metadata |= {f"{layout.architecture}.{key}": value for key, value in keys.items()}
    metadata |= vocabulary_keys(
        source.tokenizer, config.vocab_size, source.eos_ids, layout.architecture
    )
    tensors = _quantised_tensors(source, saving, mix)
    names = TensorNames.of(Keys(GgufFile(path, metadata, tensors)), layout.renamed)
    named = {_name_in_file(names, name): tensor for name, tensor in tensors.items()}
    return GgufFile(path, metadata, named | saving.more_tensors(config))


def _layout_of(model_type: str) -> tuple[GgufLayout, GgufSaving]:
    family = family_of(model_type)
    layout = family_of(family.saved_as).gguf if family.saved_as else family.gguf
    if layout and layout.saving:
        return layout, layout.saving
    layouts = filter(None, (family_of(name).gguf for name in MODEL_TYPES))
    able = ", ".join(layout.architecture for layout in layouts if layout.saving)
    raise StartupError(f"a {model_type} cannot be saved as GGUF; these can: {able}")


def _general_keys(source: ModelSource, architecture: str, mix: str) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "architecture": architecture,
        "file_type": int(LlamaFileType[f"MOSTLY_{mix.upper()}"]),
        "quantization_version": GGML_QUANT_VERSION,
    }
    defaults = source.generation_config
    for name, key in _SAMPLING.items():
        if defaults.get(name) is not None:
            keys[f"sampling.{key}"] = float(defaults[name])
    if defaults.get("top_k") is not None:
        keys["sampling.top_k"] = defaults["top_k"]
    if defaults.get("do_sample") is False:
        keys["sampling.temp"] = 0.0
    if defaults.get("repetition_penalty") not in (None, 1):
        keys["sampling.penalty_repeat"] = float(defaults["repetition_penalty"])
        keys["sampling.penalty_last_n"] = -1
    return {f"general.{key}": value for key, value in keys.items()}


def _quantised_tensors(
    source: ModelSource, saving: GgufSaving, mix: str
) -> dict[str, StoredTensor]:
    """Return the tensors that the model uses, as the file has them, by their names here."""
    config = text_config(source.config)
    recording = RecordingCheckpoint(source.open_weights())
    quantiser = Quantiser(mix, config.num_hidden_layers)
    weights = Weights(recording, quantiser)
    family = family_of(source.config.model_type)
    family.build(source.config, weights)
    family.build_draft_head(source.config, weights)
    quantiser.report()

    tensors = {}
    for name, tensor in recording.used.items():
        is_copy_of_embedding = name.endswith("lm_head.weight") and name not in quantiser.formats
        if not is_copy_of_embedding:
            stored = saving.store(config, name, _without_unit_axes(tensor))
            tensors[name] = stored.convert(quantiser.formats.get(name) or "F32")
    for name, experts in recording.stacks.items():
        target = quantiser.formats[name] or "F32"
        tensors[name] = _stacked([expert.convert(target) for expert in experts])
    return tensors


def _without_unit_axes(tensor: StoredTensor) -> StoredTensor:
    """Make a convolution's [channel, 1, tap] a matrix."""
    if len(tensor.shape) == 3 and tensor.shape[1] == 1:
        return replace(tensor, shape=tensor.shape[::2])
    return tensor


def _stacked(experts: list[StoredTensor]) -> StoredTensor:
    shape = (len(experts), *experts[0].shape)
    return StoredTensor(
        experts[0].format, shape, lambda: np.concatenate([expert.read() for expert in experts])
    )


def _name_in_file(names: TensorNames, name: str) -> str:
    plain = _BODY.sub("model.", name).removeprefix("language_model.")
    in_file = names.in_file(plain)
    if in_file is None:
        raise StartupError(f"a GGUF file has no name for the tensor {name}")
    has_ending = in_file.endswith((".weight", ".bias", ".scale", ".ssm_a"))
    return in_file if has_ending else f"{in_file}.weight"
