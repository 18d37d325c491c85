"""What a reply may consist of, given its model and its prompt."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat
from backends.chat.parsing.parameters import Parameters


class ReasoningState(enum.Enum):
    """Whether a reply can start with reasoning, after its prompt."""

    NEVER = enum.auto()
    MAY_OPEN = enum.auto()
    # The prompt has opened the block.
    OPEN = enum.auto()


@dataclass(frozen=True)
class ReplyShape:
    """What both the grammar and the parser must know of a reply before it starts."""

    reasoning: ReasoningState = ReasoningState.NEVER
    reasoning_format: ReasoningFormat | None = None
    tool_format: ToolFormat | None = None
    # The tools that may be called, as the compiled grammar describes them.
    tools: Mapping[str, Parameters] = field(default_factory=dict, compare=False)
    # The start of the answer, if the prompt has it.
    answer_so_far: str = ""
    # Whether the client gave a grammar for the answer. Any marker inside that answer is text.
    is_constrained: bool = False

    @property
    def texts(self) -> list[str]:
        """The texts that the parser must see, even where they are special tokens."""
        texts = []
        if self.reasoning_format:
            texts += self.reasoning_format.texts
        if self.tool_format:
            texts += self.tool_format.texts
        return texts
