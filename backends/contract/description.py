"""What a model is, for a person to read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backends.contract.messages import Message
from backends.contract.request import Task


@dataclass(frozen=True)
class ModelDescription:
    architecture: str
    tasks: tuple[Task, ...]
    context_length: int | None = None
    # The length of its embeddings.
    dimensions: int | None = None
    reasons: bool = False
    takes_images: bool = False
    parameter_count: int = 0
    # Such as gguf and Q4_K_M.
    file_format: str = ""
    weight_type: str = ""
    template: str = ""
    system_prompt: str = ""
    opening_messages: Sequence[Message] = ()
    # Its defaults for requests, by Ollama's names.
    parameters: Mapping[str, Any] = field(default_factory=dict)
