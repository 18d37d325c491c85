"""The released name of Qwen4's mixture of experts. Its text is the same, and so is its GGUF."""

from __future__ import annotations

from backends.models.families.qwen4_exp import build
from backends.models.family import Family

FAMILY = Family(build)
