"""Everything that a model's files say, short of the weights themselves."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError, UnsupportedModelError, one_line
from backends.contract.messages import Message
from backends.contract.request import Task
from backends.models.decision_settings import (
    SETTINGS_FILE,
    DecisionSettings,
    read_decision_settings,
)
from backends.models.decoder import Decoder, DraftHead
from backends.models.encoder import Encoder
from backends.models.families import family_of, is_encoder, is_known
from backends.models.family import SpeechSupport, VisionSupport
from backends.models.input_orders import with_inputs_in_order
from backends.models.retrieval import Retrieval, read_retrieval
from backends.models.weights import Weights
from backends.text.files import read_json, read_text
from backends.text.tokenizer import Tokenizer
from backends.weights.checkpoint import Checkpoint
from backends.weights.fp8 import is_fp8
from backends.weights.lora.adapter import Adapter
from backends.weights.lora.merging import AdaptedCheckpoint
from backends.weights.open_files import OpenFiles
from backends.weights.packed_integers import is_packed
from backends.weights.quantising import Quantiser
from backends.weights.safetensors import open_safetensors
from backends.weights.tensors import StoredTensor

log = logging.getLogger("tidemill.model")

_TEMPLATE = "chat_template.jinja"


def quantization_settings(config: Any) -> Mapping[str, Any]:
    return getattr(config, "quantization_config", None) or {}


def why_no_decoders() -> str | None:
    """Say what is missing to decode pictures, if anything."""
    if find_spec("PIL") and find_spec("av"):
        return None
    return "images need Pillow and PyAV, which the extra `vision` installs"


@dataclass(frozen=True)
class Projector:
    """The vision tower of a GGUF model."""

    # An mmproj file, or the model's own.
    path: Path
    open_weights: Callable[[], Checkpoint]
    # What `processor_config.json` would have.
    processor_config: Mapping[str, Any]
    # What stands for each type of part in a prompt, before the processor expands it.
    markers: Mapping[str, str]
    # The control tokens of pictures.
    token_ids: Mapping[str, int]


@dataclass(frozen=True)
class ModelSource:
    """A model's settings and its graphs: the `decoder`, and any `vision_tower` and `draft_head`."""

    path: Path
    config: Any
    generation_config: Mapping[str, Any]
    tokenizer: Tokenizer | None
    open_weights: Callable[[], Checkpoint]
    quantization: str | None = None
    # None for a model that generates.
    retrieval: Retrieval | None = None
    # Already merged into what `open_weights` gives.
    adapter: Adapter | None = None
    # The config as its file has it, before an adapter has changed it.
    base_config: Any = None
    # What a GGUF file calls its mix of types, such as Q4_K_M.
    file_type: str | None = None
    projector: Projector | None = None
    # Whether the user has asked to leave any vision tower out.
    is_text_only: bool = False
    # These come from a Modelfile. The first two are for requests that have none of their own.
    system_prompt: str = ""
    seed: int | None = None
    opening_messages: Sequence[Message] = ()
    # None unless the model's files say how it answers questions.
    decisions: DecisionSettings | None = None

    @property
    def task(self) -> Task:
        if self.speech:
            return "transcribe"
        return self.retrieval.task if self.retrieval else "generate"

    @cached_property
    def decoder(self) -> Decoder:
        """The decoder's graph. Building it checks the weights' shapes, and reads none of them.

        It raises `UnsupportedModelError` if our own runners cannot run the model.
        """
        family = family_of(self.config.model_type)
        settings = quantization_settings(self.config)
        is_mxfp4 = settings.get("quant_method") == "mxfp4"
        if settings and not (is_fp8(settings) or is_packed(settings) or is_mxfp4):
            raise UnsupportedModelError("the checkpoint is quantised in a transformers format")
        checkpoint = self.open_weights()
        quantiser = self._new_quantiser()
        decoder = family.build(self.config, Weights(checkpoint, quantiser, self.retrieval))
        decoder = with_inputs_in_order(decoder)
        if self.retrieval and self.retrieval.longest:
            decoder.context_length = min(decoder.context_length, self.retrieval.longest)
        checkpoint.finish()
        quantiser.report()
        return decoder

    @cached_property
    def draft_head(self) -> DraftHead | None:
        """The graph of a prediction layer. It has the decoder's names for the matrices of both."""
        weights = Weights(self.open_weights(), self._new_quantiser())
        head = family_of(self.config.model_type).build_draft_head(self.config, weights)
        return head and with_inputs_in_order(head)

    @cached_property
    def vision_tower(self) -> Encoder:
        """The graph of a model that has `vision`. Its weights are never quantised on load."""
        assert self.vision is not None
        checkpoint = (self.projector or self).open_weights()
        tower = self.vision.build_tower(self.config, Weights(checkpoint, Quantiser(None)))
        if self.projector:
            checkpoint.finish()
        return with_inputs_in_order(tower)

    @cached_property
    def vision(self) -> VisionSupport | None:
        """How the model takes pictures, or None if it is served for text alone."""
        if self.is_text_only:
            return None
        has_tower = getattr(self.config, "vision_config", None) is not None
        if self.retrieval or not has_tower or not is_known(self.config.model_type):
            return None
        support = family_of(self.config.model_type).vision
        if support is None:
            log.warning("Serving text only: this family's vision tower is not supported")
            return None
        reason = (
            self._why_no_images(support) if support.is_optional and not self.projector else None
        )
        if reason:
            log.warning("Serving text only: %s", reason)
            return None
        return support

    @cached_property
    def processor_configs(self) -> Mapping[str, Mapping[str, Any]]:
        """The settings that prepare pictures or sound, by the names of transformers' files."""
        if self.projector:
            return {"processor_config.json": self.projector.processor_config}
        return {path.name: read_json(path) for path in self.path.glob("*processor_config.json")}

    @property
    def image_settings(self) -> Mapping[str, Any] | None:
        """The image processor's config, from whichever of those files has it."""
        nested = self.processor_configs.get("processor_config.json", {}).get("image_processor")
        return self.processor_configs.get("preprocessor_config.json") if nested is None else nested

    @property
    def speech(self) -> SpeechSupport | None:
        model_type = self.config.model_type
        return family_of(model_type).speech if is_known(model_type) else None

    @cached_property
    def audio_encoder(self) -> Encoder:
        """The graph of a model that has `speech`. It is quantised as the decoder is."""
        assert self.speech is not None
        weights = Weights(self.open_weights(), self._new_quantiser())
        return self.speech.build_encoder(self.config, weights)

    @property
    def audio_positions(self) -> StoredTensor:
        assert self.speech is not None
        weights = Weights(self.open_weights(), Quantiser(None))
        return self.speech.encoder_positions(self.config, weights)

    def _new_quantiser(self) -> Quantiser:
        return Quantiser(self.quantization, self.config.get_text_config().num_hidden_layers)

    def _why_no_images(self, support: VisionSupport) -> str | None:
        if cause := why_no_decoders():
            return cause
        if not any(self.path.glob("*processor_config.json")):
            return f"{self.path} has no preprocessor_config.json"
        try:
            support.build_tower(self.config, Weights(self.open_weights(), Quantiser(None)))
        except StartupError as error:
            return f"the weights have no vision tower that can be used: {error}"
        return None

    @property
    def eos_ids(self) -> frozenset[int]:
        """The tokens that any of the model's files name as the end of a reply."""
        tokens: set[int] = set()
        for ids in (
            self.generation_config.get("eos_token_id"),
            getattr(self.config, "eos_token_id", None),
            getattr(self.config.get_text_config(), "eos_token_id", None),
            self.tokenizer.eos_id if self.tokenizer else None,
        ):
            if isinstance(ids, int):
                tokens.add(ids)
            elif ids:
                tokens.update(ids)
        return frozenset(tokens)


def open_folder(
    folder: Path,
    *,
    trust_remote_code: bool,
    with_tokenizer: bool,
    task: str = "auto",
    adapter: Adapter | None = None,
    opened: OpenFiles | None = None,
) -> ModelSource:
    """Open a transformers checkpoint. An adapter's own files come before its base's."""
    config = read_config(folder, trust_remote_code=trust_remote_code)
    base_config = copy.deepcopy(config) if adapter else None
    if adapter:
        adapter.adjust(config)

    def folder_with(name: str) -> Path:
        # Training may have changed the tokens, the chat template and the defaults.
        if adapter and adapter.folder and (adapter.folder / name).exists():
            return adapter.folder
        return folder

    files = opened or OpenFiles()

    def open_weights() -> Checkpoint:
        stored = open_safetensors(folder, files, quantization_settings(config))
        return AdaptedCheckpoint(stored, adapter) if adapter else stored

    tokenizer_folder = folder_with("tokenizer_config.json")
    tokenizer = _tokenizer(tokenizer_folder, config, trust_remote_code) if with_tokenizer else None
    generation = read_json(folder_with("generation_config.json") / "generation_config.json")
    retrieval = read_retrieval(
        folder,
        config,
        tokenizer.pretrained if tokenizer else None,
        task,
        is_encoder=is_encoder(config),
    )
    source = ModelSource(
        folder,
        config,
        generation,
        tokenizer,
        open_weights,
        retrieval=retrieval,
        adapter=adapter,
        base_config=base_config,
        decisions=read_decision_settings(folder_with(SETTINGS_FILE)),
    )
    if tokenizer and source.vision:
        # The processor's template knows images. So may the tokenizer's, which text has to keep.
        own = tokenizer.pretrained.chat_template
        if not (source.vision.is_optional and "image" in str(own)):
            template = read_json(tokenizer_folder / "chat_template.json").get("chat_template")
            tokenizer.pretrained.chat_template = template or own
    template_folder = folder_with(_TEMPLATE)
    if tokenizer and template_folder not in (folder, tokenizer_folder):
        tokenizer.pretrained.chat_template = templates_in(template_folder)
    return source


def templates_in(folder: Path) -> str | dict[str, str]:
    """Read a folder's chat template, with any others by their names, as a tokenizer would."""
    default = read_text(folder / _TEMPLATE)
    others = sorted(folder.glob("additional_chat_templates/*.jinja"))
    named = {path.stem: read_text(path) for path in others}
    return {"default": default, **named} if named else default


def read_config(folder: Path, *, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    if not (folder / "config.json").is_file():
        raise StartupError(f"{folder} is not a model: it has no config.json")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise StartupError(f"cannot use {folder / 'config.json'}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "the model brings its own code, which runs only with --trust-remote-code"
    return one_line(error)[:300]


def _tokenizer(folder: Path, config: Any, trust_remote_code: bool) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        # Where mistral-common is installed, it would take over, and it has no chat template.
        loaded = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code, mistral_format=False
        )
    except Exception as error:
        raise StartupError(f"cannot load the tokenizer in {folder}: {_cause(error)}") from error
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if len(loaded) <= len(loaded.added_tokens_decoder) + 1:
        raise StartupError(f"{folder} has no vocabulary: tokenizer.json is missing or empty")
    return Tokenizer(loaded)
