"""From the `model` setting to the model's files, whatever their format."""

from __future__ import annotations

import logging
from dataclasses import replace

from backends.chat.template_file import read_template
from backends.contract.errors import StartupError
from backends.models.source import ModelSource, open_folder
from backends.runtime.options import LocalOptions
from backends.weights.hub import locate
from backends.weights.tensors import KERNEL_FORMATS, Checkpoint, StoredTensor

log = logging.getLogger("tidemill.model")

_FLOAT_FORMATS = ("F32", "F16", "BF16")


def open_source(options: LocalOptions) -> ModelSource:
    template = read_template(options.chat_template) if options.chat_template else None
    source = _open_files(options)
    if template and source.tokenizer:
        source.tokenizer.pretrained.chat_template = template
    return source


def _open_files(options: LocalOptions) -> ModelSource:
    path = locate(options.model, trust_remote_code=options.trust_remote_code)
    with_tokenizer = not options.skip_tokenizer_init
    if path.is_file():
        from backends.models.gguf_source import open_gguf

        if options.quantization:
            raise StartupError("quantization is for safetensors; a GGUF file is served as it is")
        return open_gguf(path, with_tokenizer=with_tokenizer)
    source = open_folder(
        path, trust_remote_code=options.trust_remote_code, with_tokenizer=with_tokenizer
    )
    if not (target := options.quantization):
        return source
    return replace(source, open_weights=lambda: _quantised(source.open_weights(), target.upper()))


def _quantised(checkpoint: Checkpoint, target: str) -> Checkpoint:
    block, _ = KERNEL_FORMATS[target]
    left_alone = []

    def convert(name: str, tensor: StoredTensor) -> StoredTensor:
        # A router is tiny, and its small errors would swap whole experts.
        is_router = name.endswith("mlp.gate.weight")
        if len(tensor.shape) != 2 or tensor.format not in _FLOAT_FORMATS or is_router:
            return tensor
        if tensor.shape[1] % block:
            left_alone.append(name)
            return tensor
        # The vocabulary's matrices lose the most from four bits.
        return tensor.convert("Q8_0" if "embed_tokens" in name or "lm_head" in name else target)

    converted = {name: convert(name, tensor) for name, tensor in checkpoint.items()}
    if left_alone:
        message = "%d matrices, such as %s, are not quantised: their width is no multiple of %d"
        log.warning(message, len(left_alone), left_alone[0], block)
    return converted
