"""Ends a forced run of calls when one repeats: a model that may not answer often loops."""

from __future__ import annotations

from dataclasses import replace

from backends.contract.output import ToolCall


class RepeatFilter:
    """Holds a call back for as long as it may turn out to be an earlier one."""

    def __init__(self) -> None:
        self._earlier: dict[str | None, list[str]] = {}
        self._name: str | None = None
        self._pieces: list[str] = []
        self._length = 0
        self._held: ToolCall | None = None
        self._alike: list[str] = []
        self.has_repeated = False

    def push(self, pieces: list[ToolCall], *, last: bool = False) -> list[ToolCall]:
        passed = []
        for piece in pieces:
            if self.has_repeated:
                break
            if piece.id is not None:
                self._earlier.setdefault(self._name, []).append("".join(self._pieces))
                self._name, self._pieces, self._length = piece.name, [], 0
                self._held, self._alike = piece, self._earlier.get(piece.name, [])
            text = piece.arguments
            self._alike = [each for each in self._alike if each.startswith(text, self._length)]
            self._pieces.append(text)
            self._length += len(text)
            self.has_repeated = any(len(each) == self._length for each in self._alike)
            if not self._alike:
                passed.append(self._release() if self._held else piece)
        return (
            [*passed, self._release()] if last and self._held and not self.has_repeated else passed
        )

    def _release(self) -> ToolCall:
        assert self._held is not None
        call, self._held = replace(self._held, arguments="".join(self._pieces)), None
        return call
