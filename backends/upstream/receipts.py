"""Reads the receipt of an upstream's reply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from backends.contract.errors import RequestError
from backends.contract.receipt import Receipt


def receipt_in(reply: Mapping[str, Any]) -> Receipt | None:
    """Return a tidemill's receipt. Another program may mean something else by that name."""
    try:
        return Receipt.parse(reply["receipt"]) if "receipt" in reply else None
    except RequestError:
        return None
