"""How each family's vision tower lies in an mmproj file. Each module has its `LAYOUTS`."""

from __future__ import annotations

from backends.models.projectors import idefics3, qwen
from backends.models.projectors.layout import ProjectorLayout

LAYOUTS: tuple[ProjectorLayout, ...] = (*idefics3.LAYOUTS, *qwen.LAYOUTS)
