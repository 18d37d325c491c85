"""All that is kept of computed tokens, and how much of a prompt it can spare a sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from scheduler.blocks import BlockPool, hash_full_blocks
from scheduler.config import SchedulerConfig
from scheduler.pages import Pages, WindowPages
from scheduler.sequence import Sequence
from scheduler.states import States
from scheduler.step import NO_STATE, Slice

Part: TypeAlias = Literal["blocks", "window", "states"]
# A block or a snapshot, by its hash.
Item: TypeAlias = tuple[Part, bytes]


@dataclass(frozen=True, slots=True)
class Prefix:
    """Computing goes on from `length`. `blocks` has the cached ones for each kind of pages.

    Those of the first kind may reach further, where a window or a state is no longer at hand.
    They are shared all the same: computing them again writes the very same bits."""

    length: int
    blocks: tuple[list[int], ...]
    snapshot: int = NO_STATE


class Cache:
    def __init__(self, config: SchedulerConfig) -> None:
        self._size, self._shares = config.block_size, config.enable_prefix_caching
        self.whole = Pages(config.blocks, config.block_size)
        self.window = WindowPages(config) if config.window else None
        self.states = States(config) if config.states else None
        self.pages = (self.whole, self.window) if self.window else (self.whole,)
        self.pools: dict[Part, BlockPool] = {"blocks": self.whole.pool}
        self.pools |= {"window": self.window.pool} if self.window else {}
        self.pools |= {"states": self.states.pool} if self.states else {}
        # Gets the hashes of each prompt once it is computed, and of each sequence that leaves.
        self.on_chain: Callable[[list[bytes]], None] | None = None
        self._chains: list[list[bytes]] = []

    def holds(self, item: Item) -> bool:
        return self.pools[item[0]].find(item[1]) is not None

    def find(self, sequence: Sequence) -> Prefix | None:
        """None if the sequence must wait a step, for a slot or for a snapshot being written."""
        usable = sequence.first_logits_position // self._size if self._shares else 0
        hashes = hash_full_blocks(sequence, self._size)[:usable] if usable else []
        blocks = self.whole.pool.find_prefix(hashes)
        del hashes[len(blocks) :]
        counts = self._resumable(hashes, self.holds)
        count, snapshot = 0, NO_STATE
        for each in reversed(counts):
            if self.states and hashes[each - 1] in self.states.coming:
                return None
            found = self.states.pool.find(hashes[each - 1]) if self.states else NO_STATE
            if found is not None:
                count, snapshot = each, found
                break
        if self.states and not self.states.has_room(snapshot):
            return None
        in_window = (self.window.find(hashes[:count]),) if self.window else ()
        return Prefix(count * self._size, (blocks, *in_window), snapshot)

    def reach(self, hashes: list[bytes], has: Callable[[Item], bool]) -> tuple[int, int]:
        """How many blocks of a chain are had, and after how many computing could go on."""
        gaps = (count for count, digest in enumerate(hashes) if not has(("blocks", digest)))
        matched = next(gaps, len(hashes))
        counts = reversed(self._resumable(hashes[:matched], has))
        usable = (at for at in counts if not self.states or has(("states", hashes[at - 1])))
        return matched, next(usable, 0)

    def needed_for(self, hashes: list[bytes], matched: int, reached: int) -> list[Item]:
        """What `find` is to find, for a result of `reach`."""
        first_seen = self.window.first_seen(reached * self._size) if self.window else reached
        spans: dict[Part, list[bytes]] = {
            "blocks": hashes[:matched],
            "window": hashes[first_seen:reached],
            "states": hashes[reached - 1 : reached],
        }
        return [(part, digest) for part in self.pools for digest in spans[part]]

    def _resumable(self, hashes: list[bytes], has: Callable[[Item], bool]) -> range | list[int]:
        if self.window is None:
            return range(1, len(hashes) + 1)
        return [*self.window.resumable(has(("window", digest)) for digest in hashes)]

    def start(self, sequence: Sequence, prefix: Prefix) -> None:
        sequence.computed = prefix.length
        # A chat's next turn repeats the prompt, short of the few tokens that opened the reply.
        next_turn = (sequence.prompt_length // self._size - 1) * self._size
        # Where this prompt parts from an earlier one, others may too: after a system prompt, say.
        parting = min(len(prefix.blocks[0]) * self._size, next_turn)
        sequence.likely_branches = (prefix.length, parting, next_turn)
        for pages, blocks in zip(self.pages, prefix.blocks, strict=True):
            pages.start(sequence, blocks)
        if self.states:
            self.states.start(sequence, prefix.snapshot)

    def lacking(self, sequence: Sequence, length: int) -> Pages | None:
        """The pages that have too few free blocks for this length, if any."""
        for pages in self.pages:
            if pages.room(sequence) < length:
                return pages
        return None

    def room_for_drafts(self, sequence: Sequence) -> int:
        room = min(pages.room(sequence) for pages in self.pages) - len(sequence.tokens)
        return min(room, self.states.room_for_drafts) if self.states else room

    def reserve(self, sequence: Sequence, length: int) -> None:
        for pages in self.pages:
            pages.reserve(sequence, length)
        if self.states and sequence.drafted:
            self.states.plan_draft(sequence)

    def reserve_ahead(self, sequence: Sequence, piece: Slice) -> tuple[tuple[int, int], ...] | None:
        """Room for the token after this slice: its `Slice.states`, or None if there is no room."""
        end = piece.end + 1
        if piece.end % self._size == 0:
            if self.lacking(sequence, end):
                return None
            for pages in self.pages:
                pages.reserve(sequence, end)
        if not self.states:
            return ()
        slot = self.states.plan_ahead(sequence, end)
        return None if slot is None else (piece.states[-1], (end, slot))

    def offer(self, sequence: Sequence, end: int) -> None:
        """Blocks are published before they are computed, so that requests which arrive together
        share a prefix."""
        if self._publish(sequence, sequence.computed, end) and self.states:
            self.states.plan_snapshots(sequence, end)

    def settle(self, *, computed: bool) -> None:
        """The step is over. If it was not `computed`, trust none of its blocks."""
        for pages in self.pages:
            pages.settle(computed=computed)
        if self.states:
            self.states.coming.clear()
        self.hand_over()

    def hand_over(self) -> None:
        """Call between steps, when all that is published is computed."""
        while self.on_chain and self._chains:
            self.on_chain(self._chains.pop(0))

    def advance(self, sequence: Sequence, count: int, accepted: int) -> None:
        """`count` known tokens have been computed, and then `accepted` drafted ones."""
        computed = sequence.computed + count + accepted
        if accepted:
            self._publish(sequence, computed - accepted, computed)
        if self.window:
            self.window.slide(sequence, computed)
        if self.states:
            self.states.advance(sequence, computed)
        ends_prompt = sequence.computed < sequence.prompt_length <= computed
        sequence.computed = computed
        if ends_prompt:
            self._note_chain(sequence)

    def evict(self, sequence: Sequence) -> None:
        self._note_chain(sequence)
        for pages in self.pages:
            pages.evict(sequence)
        if self.states:
            self.states.evict(sequence)
        sequence.computed = 0

    def _note_chain(self, sequence: Sequence) -> None:
        if self.on_chain:
            self._chains.append(sequence.block_hashes[: sequence.computed // self._size])

    def _publish(self, sequence: Sequence, start: int, end: int) -> bool:
        if not (self._shares and (filled := range(start // self._size, end // self._size))):
            return False
        hash_full_blocks(sequence, self._size)
        for pages in self.pages:
            pages.publish(sequence, filled)
        return True
