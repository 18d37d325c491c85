"""Has transformers read a model's weights, and checks that it lost none of them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.quantizers import AutoHfQuantizer

from backends.contract.errors import StartupError, one_line
from backends.models.source import ModelSource, quantization_settings
from backends.transformers.merging import merge
from backends.weights.checkpoint import Checkpoint
from backends.weights.formats import FLOAT_FORMATS
from backends.weights.fp8 import SCALE_ENDINGS, is_fp8
from backends.weights.lora.merging import AdaptedCheckpoint
from backends.weights.lora.update import QUANTISED_BASE
from backends.weights.safetensors import WITHOUT_EFFECT
from backends.weights.tensors import FP8_FORMATS
from backends.weights.weight_files import is_pickle, weight_files


def build(constructor: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """Call into transformers, and turn whatever it raises into a `StartupError`."""
    try:
        return constructor(*arguments, **settings)
    except Exception as error:
        cause = one_line(error)[:200]
        raise StartupError(f"transformers cannot load it as a causal model: {cause}") from error


def check_quantization(config: Any) -> None:
    """Refuse weights that are quantised in a way that this installation cannot run."""
    settings = quantization_settings(config)
    if not settings or is_fp8(settings):
        return
    method = settings.get("quant_method")
    if method is None and hasattr(config, "quantization"):
        raise StartupError("its weights are quantised for MLX; use the original or a GGUF file")
    if not build(AutoHfQuantizer.supports_quant_method, settings):
        raise StartupError(f"the quantisation {method!r} is not supported")
    quantizer = build(AutoHfQuantizer.from_config, copy.deepcopy(settings), pre_quantized=True)
    build(quantizer.validate_environment, device_map=None, weights_only=True)


def load_weights(
    source: ModelSource, model_class: Any, dtype: torch.dtype, trusts_code: bool
) -> Any:
    """Return the model with its weights, and with any adapter merged into them."""
    quantization = quantization_settings(source.config)
    model, report = _from_pretrained(source, model_class, dtype, trusts_code)
    # With peft installed, transformers itself applies an adapter that lies beside the weights.
    if source.adapter and not getattr(model, "peft_config", None):
        if quantization and not is_fp8(quantization):
            raise StartupError(QUANTISED_BASE)
        stored = _base_checkpoint(source) if quantization else None
        merge(model, source.adapter, source.config.get_text_config().vocab_size, stored)
    _check_report(model, report)
    return model


def _from_pretrained(
    source: ModelSource, model_class: Any, dtype: torch.dtype, trusts_code: bool
) -> Any:
    """Return the model, and transformers' report of missing and unexpected tensors."""
    quantization = quantization_settings(source.config)
    config = source.base_config or source.config
    if is_fp8(quantization):
        config = copy.deepcopy(config)
        del config.quantization_config
        tensors = _dequantised(_base_checkpoint(source), dtype)
        return _from_tensors(model_class, config, tensors, dtype)
    check_quantization(source.config)
    if not quantization and _is_misread_beside(source):
        tensors = _dequantised(_base_checkpoint(source), dtype)
        return _from_tensors(model_class, config, tensors, dtype)
    if pickles := _pickles(source.path):
        tensors = {}
        for path in pickles:
            tensors |= build(torch.load, path, map_location="cpu", weights_only=True)
        return _from_tensors(model_class, config, tensors, dtype)
    return build(
        AutoModelForCausalLM.from_pretrained,
        source.path,
        dtype=dtype,
        output_loading_info=True,
        trust_remote_code=trusts_code,
        # Mapped weights would follow their file when it is overwritten, or end in SIGBUS.
        disable_mmap=True,
    )


def _is_misread_beside(source: ModelSource) -> bool:
    """Tell whether transformers would find the adapter by itself, and might apply it wrongly.

    It adds no tokens, and takes experts' factors to lie as the installed peft has them.
    """
    adapter = source.adapter
    if adapter is None or adapter.folder != source.path:
        return False
    size = source.config.get_text_config().vocab_size
    return bool(adapter.experts) or size != source.base_config.get_text_config().vocab_size


def _base_checkpoint(source: ModelSource) -> Checkpoint:
    checkpoint = source.open_weights()
    return checkpoint.base if isinstance(checkpoint, AdaptedCheckpoint) else checkpoint


def _from_tensors(
    model_class: Any, config: Any, tensors: dict[str, torch.Tensor], dtype: torch.dtype
) -> Any:
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config()
    return build(
        model_class.from_pretrained,
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        output_loading_info=True,
    )


def _check_report(model: Any, report: dict[str, Any]) -> None:
    # transformers would fill them with random numbers.
    if missing := report["missing_keys"]:
        raise StartupError(f"the weights lack {len(missing)} tensors, such as {min(missing)}")
    modules = {_module_name(name) for name, _ in model.named_parameters()}
    for name in sorted(report["unexpected_keys"]):
        if _module_name(name) in modules and not name.endswith(WITHOUT_EFFECT):
            raise StartupError(f"the weights have the tensor {name}, which transformers ignores")


def _module_name(parameter_name: str) -> str:
    return parameter_name.rpartition(".")[0]


def _pickles(folder: Path) -> list[Path]:
    """List the weight files in torch's own format, which transformers would always map."""
    return [path for path in weight_files(folder) if is_pickle(path)]


def _dequantised(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    def values(name: str, index: int | None = None) -> torch.Tensor:
        tensor = checkpoint.get(name, index)
        assert tensor is not None
        if tensor.format not in (*FLOAT_FORMATS, "FP8"):
            raise StartupError(f"{name} is stored as {tensor.format}, which is not supported")
        return torch.from_numpy(np.array(tensor.floats())).to(dtype)

    stored = checkpoint.tensors
    in_fp8 = {name for name, tensor in stored.items() if tensor.format in FP8_FORMATS}
    scales = {name + ending for name in in_fp8 for ending in SCALE_ENDINGS}
    tensors = {}
    for name, tensor in stored.items():
        if name in scales or name.endswith(WITHOUT_EFFECT):
            continue
        is_stack_of_experts = name in in_fp8 and len(tensor.shape) > 2
        if is_stack_of_experts:
            tensors[name] = torch.stack([values(name, index) for index in range(tensor.shape[0])])
        else:
            tensors[name] = values(name)
    return tensors
