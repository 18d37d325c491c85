"""The bodies with which vLLM's and SGLang's clients load adapters and weights."""

from __future__ import annotations

from pydantic import Field

from gateway.http.fields import WireModel

_MODEL = "The model to change. Default: the first."


class UnloadAdapterBody(WireModel):
    reported_unless = {"lora_int_id": (), "lora_id": ()}

    lora_name: str


class LoadAdapterBody(WireModel):
    reported_unless = {"lora_id": ()}

    lora_name: str = Field(min_length=1, max_length=200)
    lora_path: str = Field(min_length=1, description="A path in `--lora-dir`, or relative to it.")
    model: str | None = Field(None, description=_MODEL)
    load_inplace: bool = Field(True, description="Replace an adapter that has this name.")
    pinned: bool = Field(False, description="Keep it in memory even when it is idle.")


class UpdateWeightsBody(WireModel):
    refused_unless = {"load_format": ("auto", "safetensors")}
    # No cached block meets other weights, and the others concern only SGLang's own workings.
    reported_unless = {
        "flush_cache": (True,),
        "is_async": (False,),
        "torch_empty_cache": (False,),
        "recapture_cuda_graph": (False,),
        "token_step": (0,),
    }

    model_path: str = Field(min_length=1, description="A folder in `--lora-dir`.")
    model: str | None = Field(None, description=_MODEL)
    weight_version: str | None = Field(
        None, min_length=1, max_length=200, description="Default: the number of updates so far."
    )
    abort_all_requests: bool = False
    keep_pause: bool = Field(False, description="Hold new requests back until `/resume`.")
