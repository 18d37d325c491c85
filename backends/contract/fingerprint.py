"""Names the arithmetic that a model's results depend on, besides its weights and the request."""

from __future__ import annotations

import re

# Raise one with any change that moves a bit of a result. For the CPU, a test sees to that.
ARITHMETIC_VERSIONS = {"cpu": 2, "cuda": 2}

# Release 0.1.0 named itself, and a CPU's instruction set.
_EARLIER = re.compile(
    r"tidemill-0\.1\.0-(?:(cpu)-(?:avx512-vnni|avx512|avx-vnni|avx2|neon-dotprod|portable)|(cuda))-"
)


def fingerprint_of(device: str, forms: str) -> str:
    return f"tidemill-{device}-v{ARITHMETIC_VERSIONS[device]}-{forms}"


def in_present_form(fingerprint: str) -> str:
    """Convert a fingerprint that an earlier release has stored."""
    return _EARLIER.sub(r"tidemill-\1\2-v1-", fingerprint)
