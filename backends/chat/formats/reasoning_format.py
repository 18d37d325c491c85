"""The description of how a model sets its reasoning apart from its answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags around a model's reasoning and its answer.

    A reply is `open`, the reasoning, `close`; one of `answer_opens`, the answer, `answer_close`.
    """

    name: str
    open: str
    close: str
    # What we write inside the tags, and after them.
    padding: str = ""
    after: str = ""
    answer_opens: tuple[str, ...] = ()
    answer_close: str = ""
    # When the answer has its tags. Those that are ordinary text count only after reasoning.
    framing: Literal["always", "optional", "after_reasoning"] = "after_reasoning"
    # Whether reasoning may start in the midst of an answer. Elsewhere its tag is text there.
    interrupts: bool = False

    @property
    def texts(self) -> list[str]:
        return [self.open, self.close, *self.answer_opens, self.answer_close]

    def ending(self) -> str:
        """Return the text with which we close the reasoning."""
        return self.padding + self.close + self.after

    def write(self, reasoning: str) -> str:
        return self.open + self.padding + reasoning + self.ending()
