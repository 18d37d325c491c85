"""A model whose files are open and checked, with the plan of the memory that it will take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from backends.contract.errors import StartupError
from backends.contract.memory import MemoryPlan, ModelPart
from backends.contract.sizes import format_size
from backends.devices.choosing import choose_placement
from backends.devices.encoders import EncoderPlacement, place_encoder
from backends.runtime.files import find_files
from backends.runtime.ledger import LEDGER
from backends.runtime.machine import usable_cpus
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.stamps import FileStamps
from backends.weights.digest import WeightsDigest
from backends.weights.projector_files import NONE

if TYPE_CHECKING:
    from backends.cpu.packed_weights import PackedWeights
    from backends.local.speech import AudioPlacement


@dataclass(frozen=True)
class KeptWeights:
    """A predecessor's weights, held in memory for a model that would load the same ones."""

    packed: PackedWeights
    digest: str


class Predecessor(Protocol):
    """The core of a model that a reload replaces."""

    def lend_weights(self, options: LocalOptions, stamps: FileStamps) -> KeptWeights | None: ...

    def cache_bytes_for(self, options: LocalOptions) -> int: ...


class OpenedModel:
    """A model that has loaded no weights yet. Close it once they are loaded, or will not be."""

    def __init__(
        self, options: LocalOptions, kind: str, predecessors: Sequence[Predecessor] = ()
    ) -> None:
        self.options = options
        files = find_files(options)
        self.files = files
        self.stamps = FileStamps(options, files)
        self.threads = options.threads or usable_cpus()
        with ExitStack() as resources, self.stamps.explaining_failures():
            offers = (core.lend_weights(options, self.stamps) for core in predecessors)
            kept = next(filter(None, offers), None)
            self.kept = kept
            self.weights_digest: Callable[[], str]
            if kept:
                resources.callback(kept.packed.close)
                self.weights_digest = lambda: kept.digest
            else:
                # First, so that it has the cores that importing leaves idle.
                digest = WeightsDigest(files.weights, files.adapter, files.opened, self.threads)
                resources.callback(digest.close)
                self.weights_digest = digest.result
            source = open_source(options, files)
            self.source = source
            # Ranks and a later fallback must find the very files that were opened here.
            pinned = replace(options, **files.as_settings)
            if files.weights.is_file():
                mmproj = str(source.projector.path) if source.projector else NONE
                pinned = replace(pinned, mmproj=mmproj)
            earlier_caches = [predecessor.cache_bytes_for(options) for predecessor in predecessors]
            pinned = replace(pinned, earlier_cache_bytes=max(earlier_caches, default=0))
            self.placement = choose_placement(source, pinned, kind, kept.packed if kept else None)
            self.tower = self._place_tower()
            self.vision_parts = self._plan_vision()
            self.audio = self._place_audio()
            audio_parts = [self.audio.weights] if self.audio else []
            self.plan = MemoryPlan((*self.placement.plan(), *self.vision_parts, *audio_parts))
            self._resources = resources.pop_all()

    def require_room(self) -> None:
        """Refuse a model of several parts before the first is read. A runner checks its own."""
        if not self.audio:
            return
        new = (part for part in self.plan.parts if part.memory is LEDGER and not part.is_loaded)
        parts = [part for part in new if not part.can_shrink]
        free = LEDGER.free()
        if sum(part.size for part in parts) >= free:
            needs = ", ".join(f"{format_size(part.size)} for its {part.name}" for part in parts)
            raise StartupError(
                f"the model does not fit: it needs {needs}, "
                f"and {format_size(free)} of memory is available"
            )

    def projector_digest(self) -> str | None:
        """Hash the mmproj file, if the model has one."""
        projector = self.source.projector
        if not (self.tower and projector) or projector.path == self.files.weights:
            return None
        with closing(
            WeightsDigest(projector.path, None, self.files.opened, self.threads)
        ) as digest:
            return digest.result()

    def close(self) -> None:
        self._resources.close()

    def _place_audio(self) -> AudioPlacement | None:
        device = self.placement.encoder_device
        if not (device and self.source.speech):
            return None
        from backends.local.speech import AudioPlacement

        return AudioPlacement(self.source, self.options, device)

    def _place_tower(self) -> EncoderPlacement | None:
        device = self.placement.encoder_device
        if not (device and self.source.vision and self.source.tokenizer):
            return None
        return place_encoder("vision tower", self.source.vision_tower, self.options, device)

    def _plan_vision(self) -> list[ModelPart]:
        if self.tower is None:
            return []
        cache = ModelPart("image cache (media.cache_bytes)", self.options.media.cache_bytes, LEDGER)
        return [replace(part, is_deferred=True) for part in (self.tower.weights, cache)]
