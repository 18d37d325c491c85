"""What one HTTP request asks of a model, in terms of no API."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from backends.contract.receipt import Receipt
from backends.contract.request import GenerationRequest, Task


@dataclass(frozen=True)
class Job:
    # As the client named it, if at all.
    model: str | None
    # Usually one. Choice indices continue from one request to the next. With none, the job only
    # loads or unloads the model.
    requests: Sequence[GenerationRequest]
    # How long a lazy model stays loaded afterwards, if not as configured.
    keep_seconds: float | None = None
    # Those of an earlier reply that this one must repeat: one in all, or one for each choice.
    receipts: Sequence[Receipt] = ()

    @property
    def task(self) -> Task:
        return self.requests[0].task if self.requests else "generate"

    @property
    def choices(self) -> int:
        return sum(request.choices for request in self.requests)
