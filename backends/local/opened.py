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
from backends.models.ops import NgramEmbed
from backends.models.updating import with_tensors
from backends.runtime.files import find_files
from backends.runtime.ledger import LEDGER
from backends.runtime.machine import usable_cpus
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.stamps import FileStamps
from backends.text.tokenizer import Tokenizer
from backends.weights.digest import WeightsDigest
from backends.weights.in_memory import LentTensors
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
    """A model that has loaded no weights yet. Close it once they are loaded, or will not be.

    With new weights it may keep its earlier `tokenizer`, and `lent` tensors replace its files'.
    """

    def __init__(
        self,
        options: LocalOptions,
        kind: str,
        predecessors: Sequence[Predecessor] = (),
        *,
        tokenizer: Tokenizer | None = None,
        lent: LentTensors | None = None,
    ) -> None:
        self.options = options
        self.is_from_files = lent is None
        files = find_files(options)
        self.files = files
        self.stamps = FileStamps(options, files)
        self.threads = options.threads or usable_cpus()
        with ExitStack() as resources, self.stamps.explaining_failures():
            offers = (core.lend_weights(options, self.stamps) for core in predecessors)
            kept = None if lent else next(filter(None, offers), None)
            self.kept = kept
            self.weights_digest: Callable[[], str]
            if kept:
                resources.callback(kept.packed.close)
                self.weights_digest = lambda: kept.digest
            else:
                # First, so that it has the cores that importing leaves idle.
                weights = files.updated or files.weights
                digest = WeightsDigest(weights, files.adapter, files.opened, self.threads, lent)
                resources.callback(digest.close)
                self.weights_digest = digest.result
            source = open_source(options, files, tokenizer)
            if lent:
                source = with_tensors(source, lent.tensors)
            self.source = source
            # Ranks and a later fallback must find the very files that were opened here.
            pinned = replace(options, **files.as_settings)
            if files.weights.is_file():
                mmproj = str(source.projector.path) if source.projector else NONE
                pinned = replace(pinned, mmproj=mmproj)
            earlier_caches = [predecessor.cache_bytes_for(options) for predecessor in predecessors]
            pinned = replace(pinned, earlier_cache_bytes=max(earlier_caches, default=0))
            self.placement = choose_placement(source, pinned, kind, kept.packed if kept else None)
            self._check_new_weights(lent)
            self.tower = self._place_tower()
            self.vision_parts = self._plan_vision()
            self.audio = self._place_audio()
            audio_parts = [self.audio.weights] if self.audio else []
            self.plan = MemoryPlan((*self.placement.plan(), *self.vision_parts, *audio_parts))
            self._resources = resources.pop_all()

    @property
    def runs_here(self) -> bool:
        """Whether our own kernels run it, in this process alone."""
        return self.placement.runs_own_kernels and self.options.tensor_parallel_size == 1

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

    def _check_new_weights(self, lent: LentTensors | None) -> None:
        if (lent or self.files.updated) and not self.placement.runs_own_kernels:
            raise StartupError("a model that runs on transformers takes no new weights")
        if lent is None:
            return
        if not self.runs_here:
            raise StartupError("with tensor_parallel_size, new weights must be a folder")
        has_ngrams = self.source.decoder.ops_of_type(NgramEmbed)
        # Each of these reads weights after the load.
        if self.source.vision or has_ngrams or self.options.cpu_fallback:
            lent.copy()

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
