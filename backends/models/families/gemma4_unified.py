"""The Gemma 4 that has no vision tower of its own. Its text is the same, and so is its GGUF."""

from __future__ import annotations

from backends.models.families.gemma4 import build
from backends.models.family import Family

FAMILY = Family(build)
