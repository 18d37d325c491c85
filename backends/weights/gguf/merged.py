"""Takes apart the matrices that llama.cpp's converter stacks because they share their input."""

from __future__ import annotations

from typing import NamedTuple

from backends.contract.errors import StartupError
from backends.weights.gguf.reader import GgufFile


class _Stack(NamedTuple):
    upper: str
    lower: str
    # The key that has the number of the lower matrix's rows.
    rows_key: str


_STACKS = {
    "attn_qkv_gate": _Stack("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": _Stack("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
    "hc_attn_down_inject": _Stack("hc_attn_down", "hc_attn_inject", "hyper_connection.count"),
    "hc_ffn_down_inject": _Stack("hc_ffn_down", "hc_ffn_inject", "hyper_connection.count"),
}


def unmerged(file: GgufFile) -> GgufFile:
    """Return the file as it would be with each matrix by itself. No weight is read."""
    architecture = file.required("general.architecture", str)
    tensors = dict(file.tensors)
    for name, tensor in file.tensors.items():
        block, _, stem = name.removesuffix(".weight").rpartition(".")
        if stem not in _STACKS:
            continue
        stack = _STACKS[stem]
        cut = tensor.shape[0] - file.required(f"{architecture}.{stack.rows_key}", int)
        if not 0 < cut < tensor.shape[0]:
            raise StartupError(f"in {file.path}, {name} does not fit {stack.rows_key}")
        del tensors[name]
        tensors[f"{block}.{stack.upper}.weight"] = tensor.rows(slice(0, cut))
        tensors[f"{block}.{stack.lower}.weight"] = tensor.rows(slice(cut, None))
    return GgufFile(file.path, file.metadata, tensors)
