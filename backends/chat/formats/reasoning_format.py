"""The description of how a model sets its thoughts apart from its answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ReasoningFormat:
    """A reply is: `open`, a thought, `close`; one of `answer_opens`, the answer, `answer_close`."""

    name: str
    open: str
    close: str
    # What we write inside the tags, and after them.
    padding: str = ""
    after: str = ""
    answer_opens: tuple[str, ...] = ()
    answer_close: str = ""
    # When the answer has its tags. Those that are ordinary text count only after a thought.
    framing: Literal["always", "optional", "after_thought"] = "after_thought"
    # Whether a thought may start in the midst of an answer. Elsewhere its tag is text there.
    interrupts: bool = False

    @property
    def texts(self) -> list[str]:
        return [self.open, self.close, *self.answer_opens, self.answer_close]

    def ending(self) -> str:
        return self.padding + self.close + self.after

    def write(self, thought: str) -> str:
        return self.open + self.padding + thought + self.ending()
