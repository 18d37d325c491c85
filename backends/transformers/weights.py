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
from backends.weights.checkpoint import Checkpoint
from backends.weights.digest import weight_files
from backends.weights.fp8 import SCALE_ENDINGS, is_fp8
from backends.weights.lora import Adapter, plain_name
from backends.weights.safetensors import WITHOUT_EFFECT
from backends.weights.tensors import FLOAT_FORMATS, FP8_FORMATS, from_floats


def build(constructor: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    try:
        return constructor(*arguments, **settings)
    except Exception as error:
        cause = one_line(error)[:200]
        raise StartupError(f"transformers cannot load it as a causal model: {cause}") from error


def load_weights(source: ModelSource, kind: Any, dtype: torch.dtype, trusts_code: bool) -> Any:
    settings = quantization_settings(source.config)
    how = {"dtype": dtype, "output_loading_info": True}
    if is_fp8(settings):
        config = copy.deepcopy(source.config)
        del config.quantization_config
        config = config if isinstance(config, kind.config_class) else config.get_text_config()
        tensors = _dequantised(source.open_weights(), dtype)
        model, report = build(kind.from_pretrained, None, config=config, state_dict=tensors, **how)
    elif settings and not build(AutoHfQuantizer.supports_quant_method, settings):
        raise StartupError(f"the quantisation {settings['quant_method']!r} is not supported")
    elif pickles := _pickles(source.path):
        tensors = {}
        for path in pickles:
            tensors |= build(torch.load, path, map_location="cpu", weights_only=True)
        config = source.config
        config = config if isinstance(config, kind.config_class) else config.get_text_config()
        model, report = build(kind.from_pretrained, None, config=config, state_dict=tensors, **how)
    else:
        # Mapped weights would follow their file when it is overwritten, or end in SIGBUS.
        how |= {"trust_remote_code": trusts_code, "disable_mmap": True}
        model, report = build(AutoModelForCausalLM.from_pretrained, source.path, **how)
    # With peft installed, transformers itself applies an adapter that lies beside the weights.
    if source.adapter and not (is_fp8(settings) or getattr(model, "peft_config", None)):
        if settings:
            raise StartupError("an adapter cannot be merged into a base that is quantised")
        _merge(model, source.adapter)
    # transformers would fill them with random numbers.
    if missing := report["missing_keys"]:
        raise StartupError(f"the weights lack {len(missing)} tensors, such as {min(missing)}")
    running = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    for name in sorted(report["unexpected_keys"]):
        if name.rpartition(".")[0] in running and not name.endswith(WITHOUT_EFFECT):
            raise StartupError(f"the weights have the tensor {name}, which transformers ignores")
    return model


def _pickles(folder: Path) -> list[Path]:
    """Returns weights in torch's own format, which transformers would always map."""
    return [path for path in weight_files(folder) if path.match("pytorch_model*.bin")]


def _merge(model: Any, adapter: Adapter) -> None:
    names = {plain_name(name): name for name, _ in model.named_parameters(remove_duplicate=False)}
    adapter.require(set(names))
    for plain in adapter.names:
        base, (module, _, kind) = model.get_parameter(names[plain]), names[plain].rpartition(".")
        merged = adapter.applied(plain, from_floats(base.detach().float().numpy())).floats()
        # A new parameter, since another may be tied to the old one.
        weight = torch.nn.Parameter(torch.from_numpy(merged).to(base.dtype), requires_grad=False)
        setattr(model.get_submodule(module), kind, weight)


def _dequantised(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    def values(name: str, index: int | None = None) -> torch.Tensor:
        tensor = checkpoint.get(name, index)
        assert tensor is not None
        if tensor.format not in FLOAT_FORMATS:
            raise StartupError(f"{name} is stored as {tensor.format}, which is not supported")
        return torch.from_numpy(np.array(tensor.floats())).to(dtype)

    narrow = {name for name, each in checkpoint.tensors.items() if each.format in FP8_FORMATS}
    scales = {name + ending for name in narrow for ending in SCALE_ENDINGS}
    return {
        name: torch.stack([values(name, index) for index in range(tensor.shape[0])])
        if name in narrow and len(tensor.shape) > 2
        else values(name)
        for name, tensor in checkpoint.tensors.items()
        if name not in scales and not name.endswith(WITHOUT_EFFECT)
    }
