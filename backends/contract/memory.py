"""What a model needs of memory, as known before any of it is loaded."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from backends.contract.errors import UnavailableError

GPU_MEMORY = "GPU memory"


class Memory(Protocol):
    """Main memory, or a GPU's."""

    @property
    def name(self) -> str: ...

    def free(self) -> int: ...

    def capacity(self) -> int:
        """Return the bytes that would be free if no model were loaded."""


@dataclass(frozen=True)
class ModelPart:
    """One thing that a model keeps in memory, such as its weights or its KV cache."""

    name: str
    size: int
    memory: Memory
    # A KV cache makes do with less, at the cost of context length.
    can_shrink: bool = False
    # It is taken over from a predecessor, and needs no new room.
    is_loaded: bool = False
    # It loads only once a request needs it, and no model makes way for it until then.
    is_deferred: bool = False


@dataclass(frozen=True)
class MemoryPlan:
    """All parts of a model."""

    parts: tuple[ModelPart, ...] = ()

    @property
    def memories(self) -> set[str]:
        return {part.memory.name for part in self.parts}

    def shortages(self) -> set[str]:
        """Name the memories in which other models should make way.

        There are none if the model would not fit even then. It may block."""
        parts_in: defaultdict[Memory, list[ModelPart]] = defaultdict(list)
        for part in self.parts:
            if not part.is_deferred:
                parts_in[part.memory].append(part)
        short = set()
        for memory, parts in parts_in.items():
            least = sum(part.size for part in parts if not part.can_shrink)
            if least >= memory.capacity():
                return set()
            needed = sum(part.size for part in parts if not part.is_loaded)
            if needed > memory.free():
                short.add(memory.name)
        return short


class NoRoomError(UnavailableError):
    """A request needs deferred parts of a model, and the memory for them is taken."""

    def __init__(self, message: str, plan: MemoryPlan) -> None:
        super().__init__(message)
        self.plan = plan
