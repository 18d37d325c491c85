"""What the requests and the replies of these routes have in common."""

from __future__ import annotations

import abc
from typing import Any

from pydantic import Field

from backends.contract.output import Delta
from backends.contract.request import Pooling
from backends.contract.sampling import NO_LIMIT
from gateway.dialects.vectors import VectorsEncoder
from gateway.http.documents import Json
from gateway.http.fields import Integer, WireModel, agreed

_AS_USE_ACTIVATION = "The same as `use_activation`."


class PoolingFields(WireModel):
    refused_unless = {
        "stream": (False,),
        "truncation_side": ("right",),
        "mm_processor_kwargs": ({},),
        "chat_template": (),
    }
    reported_unless = {"priority": (0,), "request_id": ()}
    text_limit = "input_bytes"

    model: str | None = None
    use_activation: bool | None = Field(None, description="With false, give the logits.")
    activation: bool | None = Field(None, description=_AS_USE_ACTIVATION)
    softmax: bool | None = Field(None, description=_AS_USE_ACTIVATION)
    truncate: bool = False
    truncate_prompt_tokens: Integer = Field(0, ge=NO_LIMIT)
    cache_salt: str = ""
    user: str | None = None

    def pooling(self, **settings: Any) -> Pooling:
        wanted = agreed(
            use_activation=self.use_activation, activation=self.activation, softmax=self.softmax
        )
        most = self.truncate_prompt_tokens
        return Pooling(
            uses_activation=wanted is not False,
            truncate=self.truncate or bool(most),
            most_tokens=most if most > 0 else None,
            **settings,
        )


class ListEncoder(VectorsEncoder):
    """Encodes a list with an item for each input."""

    @abc.abstractmethod
    def item(self, choice: Delta) -> Json:
        """Return an item's fields, other than its index."""

    def whole(self, choices: list[Delta]) -> Json:
        return {
            "id": self.id,
            "object": "list",
            "created": self.created,
            "model": self.progress.model,
            "data": [{"index": choice.index, **self.item(choice)} for choice in choices],
            "usage": self.usage() | {"completion_tokens": 0},
            **self.extra_fields(choices),
        }
