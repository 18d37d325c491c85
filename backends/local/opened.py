"""A model whose files are open and checked, with the plan of the memory that it will take."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from backends.contract.errors import StartupError
from backends.contract.memory import MemoryPlan, ModelPart
from backends.contract.sizes import format_size
from backends.devices.choosing import choose_placement
from backends.local.drafting import open_draft, plan_draft
from backends.runtime.files import find_files
from backends.runtime.ledger import LEDGER
from backends.runtime.machine import usable_cpus
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.stamps import FileStamps
from backends.weights.digest import WeightsDigest


class OpenedModel:
    """It has loaded no weights. Close it once they are loaded, or will not be."""

    def __init__(self, options: LocalOptions, kind: str) -> None:
        self.options = options
        self.files = files = find_files(options)
        self.stamps = FileStamps(options, files)
        self.threads = options.threads or usable_cpus()
        with ExitStack() as on_failure, self.stamps.explaining_failures():
            # First, so that it has the cores that importing leaves idle.
            self.digest = WeightsDigest(files.weights, files.adapter, files.opened, self.threads)
            on_failure.callback(self.digest.close)
            self.source = source = open_source(options, files)
            # Ranks and a later fallback must find the very files that were opened here.
            pinned = replace(options, **files.as_settings)
            self.placement = choose_placement(source, pinned, kind)
            self.draft = open_draft(source, options) if options.draft_model else None
            self.vision_parts = self._plan_vision()
            self.draft_parts = plan_draft(self.draft, options) if self.draft else []
            self.plan = MemoryPlan((*self.placement.plan(), *self.vision_parts, *self.draft_parts))
            on_failure.pop_all()

    def require_room(self) -> None:
        """Refuse a model of several parts before the first is read. A runner checks its own."""
        if not (self.vision_parts or self.draft_parts):
            return
        parts = [part for part in self.plan.parts if part.memory is LEDGER and not part.can_shrink]
        free = LEDGER.free()
        if sum(part.size for part in parts) >= free:
            needs = ", ".join(f"{format_size(part.size)} for its {part.name}" for part in parts)
            raise StartupError(
                f"the model does not fit: it needs {needs}, "
                f"and {format_size(free)} of memory is available"
            )

    def close(self) -> None:
        self.digest.close()

    def _plan_vision(self) -> list[ModelPart]:
        if not (self.source.vision_encoder and self.source.tokenizer):
            return []
        from backends.vision.loading import tower_bytes

        return [
            ModelPart("vision tower", tower_bytes(self.source), LEDGER),
            ModelPart("image cache (media.cache_bytes)", self.options.media.cache_bytes, LEDGER),
        ]
