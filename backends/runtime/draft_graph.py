"""Chooses the graph that drafts tokens for a model: a small model, a copy, or the model's head."""

from __future__ import annotations

import enum
import logging
from dataclasses import dataclass, replace

from backends.contract.errors import StartupError
from backends.models.decoder import Decoder
from backends.models.source import ModelSource
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.weights.projector_files import NONE
from backends.weights.tensors import StoredTensor

log = logging.getLogger("tidemill.model")

# As the value of `draft_model`, this asks for the served model's own copy in four bits.
_OWN_COPY = "self"
# As a share of the served weights.
_LARGEST_COPY = 0.75


class DraftKind(enum.Enum):
    # Another model. It computes every token too, and keeps its keys beside the served model's.
    MODEL = "draft model"
    # It reads the served model's own keys and states, so a prompt costs it nothing.
    COPY = "4-bit copy"
    # A layer that goes on from the served model's hidden states, with its embedding and LM head.
    HEAD = "prediction layer"


@dataclass(frozen=True)
class DraftGraph:
    kind: DraftKind
    decoder: Decoder
    # The weights that it does not share with the served model.
    tensors: list[StoredTensor]


def draft_model_options(options: LocalOptions) -> LocalOptions | None:
    """Return the options that find a draft model's files, if it has any."""
    if not options.draft_model or options.draft_model.lower() == _OWN_COPY:
        return None
    return LocalOptions(
        options.draft_model,
        trust_remote_code=options.trust_remote_code,
        skip_tokenizer_init=options.skip_tokenizer_init,
        download=options.download,
        mmproj=NONE,
    )


def open_draft_graph(source: ModelSource, options: LocalOptions) -> DraftGraph | None:
    """Return what drafts for a model on the CPU, or None if only lookup does."""
    if not options.speculation or source.task != "generate":
        return None
    if options.tensor_parallel_size > 1:
        if options.draft_model:
            log.warning("Drafting by lookup alone: a draft model needs tensor_parallel_size 1")
        return None
    if of_files := draft_model_options(options):
        return _other_model(source, of_files)
    if options.draft_model:
        return _own_copy(source)
    return _own_head(source)


def _other_model(source: ModelSource, options: LocalOptions) -> DraftGraph:
    try:
        draft = open_source(options)
        decoder = draft.decoder
    except StartupError as error:
        raise StartupError(f"cannot use the draft model {options.model}: {error}") from error
    if draft.task != "generate":
        raise StartupError(f"the draft model {options.model} does not generate text")
    ours = source.tokenizer
    theirs = draft.tokenizer
    has_other_tokens = ours and theirs and ours.fast.get_vocab() != theirs.fast.get_vocab()
    if has_other_tokens or decoder.vocabulary != source.decoder.vocabulary:
        raise StartupError(f"the draft model {options.model} has another vocabulary")
    return DraftGraph(DraftKind.MODEL, decoder, decoder.tensors)


def _own_copy(source: ModelSource) -> DraftGraph:
    log.info("Making a 4-bit copy of the model, which drafts")
    copy = replace(source, quantization="q4_0").decoder
    copy_bytes = sum(tensor.nbytes for tensor in copy.tensors)
    share = copy_bytes / sum(tensor.nbytes for tensor in source.decoder.tensors)
    if share > _LARGEST_COPY:
        raise StartupError(
            f"draft_model {_OWN_COPY} would not pay: the copy has {share:.0%} of the model's size. "
            "Only matrices of floats, whose width is a multiple of 32, get smaller"
        )
    return DraftGraph(DraftKind.COPY, copy, copy.tensors)


def _own_head(source: ModelSource) -> DraftGraph | None:
    try:
        head = source.draft_head
    except StartupError as error:
        log.warning("The model's prediction layer is not used: %s", error)
        return None
    if head is None:
        return None
    shared = source.decoder.matrices
    own_ops = [op for op in head.ops if not any(matrix.name in shared for matrix in op.matrices)]
    return DraftGraph(DraftKind.HEAD, head, [tensor for op in own_ops for tensor in op.tensors])
