"""Blocks and snapshots that come back from a store give what computing them gave."""

import zlib
from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler.cache.hashing import hash_full_blocks
from scheduler.cache.offload import Offloader, Region
from scheduler.step import NO_STATE, Token
from tests.scheduler.fakes import continuation, drain, make, next_token, sequence

SIZE, CELL = 4, 4
KINDS = [{}, {"window": 6, "window_blocks": 40}, {"states": 16, "snapshot_interval": 8}]
KINDS.append(KINDS[1] | KINDS[2])


def mark(tokens):
    return zlib.crc32(bytes(list(tokens))).to_bytes(CELL, "little")


class MemoryRunner:
    """Each cell holds a checksum of all tokens up to its own, and is checked when it is seen."""

    def __init__(self, config, window):
        counts = {kind.name: count for kind, count in config.cache_groups.items()}
        size, self.window = SIZE * CELL, window
        self.regions = {p: Region(memoryview(bytearray(n * size)), size) for p, n in counts.items()}

    def _cells(self, piece, start):
        tables = {"blocks": (piece.block_tables[0], 0)}
        if self.window:
            tables["window"] = piece.block_tables[1], piece.start + 1 - self.window
        for part, (table, oldest) in tables.items():
            for at in range(max(start, oldest), piece.end):
                cell = self.regions[part][table[at // SIZE]][at % SIZE * CELL :][:CELL]
                yield cell, mark(piece.tokens[: at + 1])

    def execute(self, step):
        for cell, wanted in (each for piece in step for each in self._cells(piece, piece.start)):
            cell[:] = wanted
        for piece in step:
            assert all(cell == wanted for cell, wanted in self._cells(piece, 0))
            for index, (at, slot) in enumerate(piece.states):
                if index:
                    self.regions["states"][slot][:CELL] = mark(piece.tokens[:at])
                elif slot != NO_STATE:
                    assert self.regions["states"][slot][:CELL] == mark(piece.tokens[:at])
        spans = ((each, range(each.logits_from, each.logits_end)) for each in step)
        return [[Token(next_token(list(p.tokens[: at + 1]))) for at in span] for p, span in spans]


class DictStore(dict):
    def has(self, item):
        return item in self

    def read(self, item):
        if self[item] is None:
            del self[item]
        return self.get(item)

    def renew(self, item, rank):
        return item in self

    def write(self, item, content, rank):
        self[item] = content
        return True


def at_once(errand):
    (done := Future()).set_result(errand())
    return done


class Rig:
    def __init__(self, store, **config):
        self.scheduler, _ = make(max_num_batched_tokens=9, **config)
        self.runner, self.chains = MemoryRunner(self.scheduler.config, config.get("window")), []
        self.offloader = Offloader(self.scheduler.cache, self.runner.regions, store, at_once)
        self.scheduler.cache.on_computed = self.chains.append

    def ask(self, prompt, seconds_per_block=0):
        """The tokens that came from the cache."""
        asked = sequence(prompt, 5)
        hashes = hash_full_blocks(asked, SIZE)[: asked.first_logits_position // SIZE]
        self.offloader.restore(hashes, seconds_per_block)
        drain(self.scheduler, self.runner, asked)
        assert asked.listener.tokens == continuation(prompt, 5)
        assert not any(pool.in_use for pool in self.scheduler.cache.pools.values())
        return asked.listener.cached

    def write(self):
        while self.chains:
            self.offloader.offload(self.chains.pop(0))


PROMPT = [n * n % 3 for n in range(41)]


@pytest.mark.parametrize("config", KINDS)
def test_a_restart_keeps_as_much_as_the_memory_would_have(config):
    first = Rig(store := DictStore(), **config)
    assert first.ask(PROMPT) == 0
    first.write()
    assert Rig(store, **config).ask(PROMPT) == first.ask(PROMPT) == 40


def test_a_damaged_snapshot_gives_way_to_an_earlier_one():
    first = Rig(store := DictStore(), **KINDS[2])
    first.ask(PROMPT)
    first.write()
    store["states", hash_full_blocks(sequence(PROMPT, 1), SIZE)[9]] = None
    assert Rig(store, **KINDS[2]).ask(PROMPT) == 36


def test_a_store_that_is_slower_than_computing_is_passed_over():
    first, other = Rig(store := DictStore()), [1, *PROMPT]
    first.ask(PROMPT)
    first.ask(other)
    first.write()
    second = Rig(store)
    assert (second.ask(PROMPT), second.ask(other, seconds_per_block=1e-15)) == (40, 0)


def test_a_block_that_is_reused_while_it_is_copied_is_not_stored():
    rig = Rig(store := DictStore(), blocks=12)
    rig.ask(PROMPT)

    class Racing(Region):
        def __getitem__(self, index):
            rig.runner.regions["blocks"] = Region(self.memory, self.item_bytes)
            rig.ask([1, *PROMPT])
            return super().__getitem__(index)

    rig.runner.regions["blocks"] = Racing(*vars(rig.runner.regions["blocks"]).values())
    rig.offloader.offload(rig.chains[0])
    assert not store


PROMPTS = st.builds(
    lambda shared, own: PROMPT[:shared] + own,
    st.integers(1, 41),
    st.lists(st.integers(0, 2), max_size=9),
)


@settings(max_examples=150)
@given(
    st.sampled_from(KINDS),
    st.integers(14, 30),
    st.lists(st.one_of(PROMPTS, PROMPTS, st.sampled_from(["write", "restart"]), st.integers(0))),
)
def test_any_mix_of_restarts_late_writes_and_damage_gives_right_answers(config, blocks, actions):
    rig = Rig(store := DictStore(), blocks=blocks, **config)
    for action in actions:
        if isinstance(action, list):
            rig.ask(action)
        elif isinstance(action, int):
            store.update(dict.fromkeys(list(store)[action % (len(store) + 1) :][:1]))
        else:
            rig.write()
            rig = Rig(store, blocks=blocks, **config) if action == "restart" else rig
