"""Adapters with random factors, for any machine: they need no peft."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from backends.models.adapting import AdapterTargets
from backends.models.ops import Linear
from backends.models.source import open_folder
from backends.weights.lora.adapter import open_adapter
from backends.weights.lora.factors import PackedAdapter
from backends.weights.open_files import OpenFiles


def source_of(base):
    return open_folder(Path(base), trust_remote_code=False, with_tokenizer=False)


def write_adapter(folder, base, seed, rank=6, only="", spread=0.1):
    """Write PEFT's files, for the dense layers whose names have `only` in them."""
    products = source_of(base).decoder.ops_of_type(Linear)
    shapes = {op.matrix.origin.module: op.matrix.origin.shape for op in products if op.is_adaptable}
    # The legacy generator's stream is frozen across NumPy's releases.
    draw = np.random.RandomState(seed)
    tensors = {}
    for module, (outputs, inputs) in sorted(shapes.items()):
        if only in module:
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = draw.uniform(-spread, spread, shape).astype(np.float32)
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = values
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    settings |= {"base_model_name_or_path": str(base), "task_type": "CAUSAL_LM"}
    settings["target_modules"] = sorted({name.split(".")[-3] for name in tensors})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def packed(adapter, base):
    updates = AdapterTargets(source_of(base)).of_peft(open_adapter(adapter, OpenFiles()))
    return PackedAdapter(updates)
