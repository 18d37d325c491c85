"""How each family's vision tower lies in an mmproj file. Each module has its `LAYOUTS`."""

from __future__ import annotations

from backends.models.projectors import gemma3, gemma4, idefics3, pixtral, qwen
from backends.models.projectors.layout import ProjectorLayout

_MODULES = (gemma3, gemma4, idefics3, pixtral, qwen)
LAYOUTS: list[ProjectorLayout] = [layout for module in _MODULES for layout in module.LAYOUTS]
