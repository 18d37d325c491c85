"""The hints and unknown fields of one request, for the header `X-Tidemill-Ignored`."""

from __future__ import annotations

from collections.abc import Mapping
from urllib.parse import quote

# Proxies refuse a reply whose headers pass 4 KiB.
_MOST_NAMES, _LONGEST_NAME = 20, 96


class IgnoredFields:
    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        # Where the request's API has other names than backends do.
        self.spellings: Mapping[str, str] = {}

    def note(self, name: str) -> None:
        """Any thread may call it. The name is a client's text."""
        if len(self._names) <= _MOST_NAMES:
            name = self.spellings.get(name, name)
            spelled = quote(name[:_LONGEST_NAME], safe=":$", errors="replace")
            self._names[spelled[:_LONGEST_NAME] or '""'] = None

    def header(self) -> str:
        names = list(self._names)
        return ", ".join(names[:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES))
