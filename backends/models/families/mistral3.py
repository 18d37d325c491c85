"""Mistral 3's text: a language model of another family, beside a vision tower."""

from __future__ import annotations

from backends.models.families.idefics3 import build
from backends.models.family import Family

FAMILY = Family(build)
