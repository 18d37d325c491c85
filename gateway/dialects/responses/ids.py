"""The ids of responses and their items. An item's id names its response, so it needs no index."""

from __future__ import annotations

RESPONSE_PREFIX = "resp_"


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix(RESPONSE_PREFIX)}_{index}"


def response_id_of(item: str) -> str:
    """Return the id of the response that the item with this id belongs to."""
    without_prefix = item.partition("_")[2]
    without_index = without_prefix.rpartition("_")[0]
    return RESPONSE_PREFIX + without_index
