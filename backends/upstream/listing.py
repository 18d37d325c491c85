"""Reads what an upstream's `/v1/models` says about a model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from functools import cached_property
from typing import Any, get_args

from backends.contract.backend import BackendInfo
from backends.contract.json_text import parse_json_text
from backends.contract.request import Task
from backends.upstream.json_values import checked, field, optional

_IDENTITY = re.compile(r"[\w.+-]{1,256}@[0-9a-f]{64}", re.ASCII)


@dataclass(frozen=True)
class ListedModel:
    name: str | None = None
    # The server's program, such as "vllm", from the field `owned_by`.
    program: str = ""
    context_length: int | None = None
    # Only a tidemill tells the rest. It has an identity if its results are exact.
    identity: str | None = None
    # It takes `resume`, and has yet to load the model and so to know its identity.
    awaits_load: bool = False
    default_sampling: Mapping[str, float] = dataclass_field(default_factory=dict)

    @property
    def may_be_exact(self) -> bool:
        return self.awaits_load or self.identity is not None

    @cached_property
    def info(self) -> BackendInfo:
        fingerprint, _, digest = (self.identity or "").partition("@")
        return BackendInfo(
            "upstream",
            self.context_length,
            fingerprint or None,
            exact=bool(digest),
            tasks=get_args(Task),
            identity=self.identity,
            default_sampling=self.default_sampling,
        )


def valid_identity(told: object) -> str | None:
    """Return an upstream's identity if it is well formed, since it goes into a header of ours."""
    return told if isinstance(told, str) and _IDENTITY.fullmatch(told) else None


def find_model(body: bytes, wanted: str | None) -> ListedModel | None:
    """Return the wanted model or, without a name, the first. Bad JSON raises `ValueError`."""
    for model in field(parse_json_text(body), "data", list):
        name = checked(checked(model, dict).get("id"), str)
        if not wanted or name in (wanted, f"{wanted}:latest"):
            return _listed(name, model)
    return None


def _listed(name: str, model: dict[str, Any]) -> ListedModel:
    context_length = optional(model.get("max_model_len"), int)
    program = field(model, "owned_by", str)
    if program != "tidemill":
        return ListedModel(name, program, context_length)
    sampling = field(model, "default_sampling", dict)
    return ListedModel(
        name,
        program,
        context_length,
        identity=valid_identity(model.get("identity")),
        awaits_load=model.get("resumable") is True and "exact" not in model,
        default_sampling={key: checked(value, float) for key, value in sampling.items()},
    )
