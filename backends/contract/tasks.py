"""Which requests each kind of local model takes."""

from __future__ import annotations

from backends.contract.request import Task

# Each kind is named after its main task. "pool" asks a model for whatever vector it gives.
TASKS_OF_KIND: dict[Task, tuple[Task, ...]] = {
    "generate": ("generate", "decide"),
    "embed": ("embed", "pool"),
    "rerank": ("rerank", "score", "classify", "pool"),
    "classify": ("classify", "pool"),
    "token_classify": ("token_classify", "pool"),
    "transcribe": ("transcribe",),
}
