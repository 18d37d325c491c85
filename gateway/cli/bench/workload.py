"""What the benchmark asks for."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Endpoint: TypeAlias = Literal["chat", "completions"]

# Common enough to be one token each in most vocabularies.
_WORDS = """
    air animal answer area bank bird boat body book box bread bridge car case chair child city
    class cloud coast color country course day door dream earth end face fact family farm father
    field fire fish floor food forest friend game garden glass gold group hand head heart hill home
    horse hour house idea island job key king lake land letter life light line list map market
    milk mind money month moon morning mother music name night number ocean office page paper park
    part party people piece place plan plant point power rain river road rock room salt school sea
    ship side sky snow song sound star state stone story street sun table team time town train
    tree voice wall water way week wheel wind window winter wood word work world year
"""


@dataclass(frozen=True)
class Workload:
    model: str
    endpoint: Endpoint
    prompt_words: int
    shared_words: int
    max_tokens: int
    ignore_eos: bool
    seed: int
    extra_body: Mapping[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return "chat/completions" if self.endpoint == "chat" else "completions"

    def bodies(self) -> Iterator[dict[str, Any]]:
        """Yield request bodies. Each has fresh words, so only the shared words can be cached."""
        rng = random.Random(self.seed)
        words = _WORDS.split()
        shared = rng.choices(words, k=self.shared_words)
        while True:
            fresh = rng.choices(words, k=self.prompt_words)
            yield self._body(" ".join(shared + fresh))

    def _body(self, text: str) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "max_tokens": self.max_tokens}
        if self.endpoint == "chat":
            body["messages"] = [{"role": "user", "content": text}]
        else:
            body["prompt"] = text
        if self.ignore_eos:
            body["ignore_eos"] = True
        body |= {"stream": True, "stream_options": {"include_usage": True}, **self.extra_body}
        return {name: value for name, value in body.items() if value is not None}
