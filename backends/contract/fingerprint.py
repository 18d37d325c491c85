"""Names the arithmetic that a model's results depend on, besides its weights and the request."""

from __future__ import annotations

import re

# Raise one with any change that moves a bit of a result. For the CPU, a test sees to that.
ARITHMETIC_VERSIONS = {"cpu": 2, "cuda": 2}

# Release 0.1.0 named itself, and a CPU's instruction set.
_EARLIER = re.compile(
    r"tidemill-0\.1\.0-(?:(cpu)-(?:avx512-vnni|avx512|avx-vnni|avx2|neon-dotprod|portable)|(cuda))-"
)
# The words of a fingerprint that follow from the machine or the context, and are no format.
_NO_FORMAT = re.compile(r"tp\d+|nofma|shortrope")


def fingerprint_of(device: str, forms: str) -> str:
    return f"tidemill-{device}-v{ARITHMETIC_VERSIONS[device]}-{forms}"


def in_present_form(fingerprint: str) -> str:
    """Convert a fingerprint that an earlier release has stored."""
    return _EARLIER.sub(r"tidemill-\1\2-v1-", fingerprint)


def have_other_formats(first: str, second: str) -> bool:
    """Return whether two fingerprints of one device and version name other number formats."""
    one = first.split("-")
    other = second.split("-")
    return one[:3] == other[:3] and _formats_in(one) != _formats_in(other)


def _formats_in(words: list[str]) -> list[str]:
    # After its version, a GPU names its card.
    start = 4 if words[1:2] == ["cuda"] else 3
    return [word for word in words[start:] if not _NO_FORMAT.fullmatch(word)]
