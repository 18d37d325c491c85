"""A runner that keeps tokens where a real one keeps keys, so a paging fault changes its output."""

import threading
import zlib
from array import array
from dataclasses import replace

from scheduler.cache.kinds import PAGED, RECURRENT, Windowed
from scheduler.config import SchedulerConfig
from scheduler.policy import Scheduler
from scheduler.sequence import Match, Sequence
from scheduler.speculation import Speculation
from scheduler.step import NO_STATE, Token

VOCABULARY = 3
FAULTS = ("fail", "oom", "lost")


def next_token(history):
    return zlib.crc32(bytes(history)) % VOCABULARY


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class PagedRunner:
    """Its window blocks and its states must agree with its other blocks."""

    def __init__(self, block_size, window=0):
        self.block_size, self.window, self.steps = block_size, window, []
        self.cells, self.window_cells, self.states = {}, {}, {}
        self.early, self.rows_ahead = {}, 0

    def _cell(self, table, position):
        return table[position // self.block_size], position % self.block_size

    def copy_block(self, group, source, target):
        cells = self.cells if group == PAGED.name else self.window_cells
        for offset in range(self.block_size):
            cells[target, offset] = cells[source, offset]

    def execute(self, step):
        """Slices `ahead` are computed at once, and never again."""
        self.steps.append([piece.end - piece.start for piece in step])
        early, rest = self.early, [piece for piece in step if id(piece) not in self.early]
        self.rows_ahead += len(step) - len(rest)
        late = iter(self._compute(rest))
        results = [early[id(piece)][1] if id(piece) in early else next(late) for piece in step]
        going_on = [pair for pair in zip(step, results, strict=True) if pair[0].ahead]
        following = [
            replace(piece.ahead, tokens=piece.tokens + array("i", [tokens[-1].id]))
            for piece, tokens in going_on
        ]
        computed = zip(going_on, self._compute(following), strict=True)
        self.early = {id(piece.ahead): (piece.ahead, tokens) for (piece, _), tokens in computed}
        return results

    def _compute(self, step):
        written = [slot for piece in step for _, slot in piece.states[1:]]
        assert len(written) == len(set(written))
        for piece in step:
            for position in range(piece.start, piece.end):
                self.cells[self._cell(piece.block_tables[0], position)] = piece.tokens[position]
                if self.window:
                    cell = self._cell(piece.block_tables[1], position)
                    self.window_cells[cell] = piece.tokens[: position + 1]
        for piece in step:
            self._check_window(piece)
            self._recur(piece, written)
        return [
            [self._token(piece, at) for at in range(piece.logits_from, piece.logits_end)]
            for piece in step
        ]

    def _check_window(self, piece):
        for at in range(max(0, piece.start + 1 - self.window), piece.end if self.window else 0):
            assert (
                self.window_cells[self._cell(piece.block_tables[1], at)] == piece.tokens[: at + 1]
            )

    def _recur(self, piece, written):
        if not piece.states:
            return
        (start, source), *stops = piece.states
        assert (start, stops[-1][0]) == (piece.start, piece.end)
        assert source not in written or source == stops[-1][1]
        state = [] if source == NO_STATE else self.states[source]
        assert state == list(piece.tokens[:start])
        for end, slot in stops:
            assert end > len(state)
            self.states[slot] = state = state + list(piece.tokens[len(state) : end])

    def _token(self, piece, position):
        history = [self.cells[self._cell(piece.block_tables[0], at)] for at in range(position + 1)]
        known = position < piece.sample_from
        token = piece.tokens[position + 1] if known else next_token(history)
        return Token(token, logprob=zlib.crc32(bytes(history)))


class Guesser:
    """Finds a match of some length, in which each token is off by `error`."""

    def __init__(self, error, length=2):
        self.error, self.length = error, length

    def find(self, sequence, limit):
        guess = [token + self.error for token in continuation(sequence.tokens, limit)]
        return Match(self.length, array("i", guess))

    def remember(self, sequence):
        pass


class PagedDrafter:
    """Drafts in a `PagedRunner`'s own cache, as a model's copy does."""

    def __init__(self, runner, is_wrong):
        self.runner, self.is_wrong, self.passes = runner, is_wrong, []

    def draft(self, step):
        self.passes.append(len(step))
        guesses = []
        for piece, [token] in zip(step, self.runner._compute(step), strict=True):
            guesses.append((token.id + self.is_wrong(piece.end)) % VOCABULARY)
        return guesses


def make(lookup=None, *, is_wrong=None, blocks=64, window=0, window_blocks=0, states=0, **limits):
    """With `is_wrong`, there is a drafter too, which errs at those positions."""
    groups = {PAGED: blocks}
    if window:
        groups[Windowed(window)] = window_blocks
    if states:
        groups[RECURRENT] = states
    config = SchedulerConfig(groups, **{"block_size": 4} | limits)
    runner = PagedRunner(config.block_size, window)
    runner.drafter = is_wrong and PagedDrafter(runner, is_wrong)
    speculation = lookup and Speculation(lookup, runner.drafter)
    return Scheduler(config, speculation, copy_block=runner.copy_block), runner


class Recorder:
    def __init__(self, stop_at=None):
        self.stop_at, self.tokens, self.scores, self.finishes = stop_at, [], [], []
        self.cached, self.done = None, threading.Event()

    def on_admitted(self, cached_tokens):
        self.cached = cached_tokens

    def on_prompt_scores(self, tokens):
        self.scores += [token.logprob for token in tokens]

    def on_token(self, token):
        self.tokens.append(token.id)
        return len(self.tokens) == self.stop_at

    def on_finish(self, reason, error):
        self.finishes.append(reason)
        self.done.set()


def sequence(prompt, max_tokens, stop_at=None, **options):
    return Sequence(prompt, max_tokens, Recorder(stop_at), **options)


def step(scheduler, runner):
    scheduler.commit(runner.execute(scheduler.schedule()))
    scheduler.look_ahead()


def fail_a_step(scheduler, runner, fault, blocks_left):
    """`blocks_left` is the size of the cache that replaces a lost one."""
    slices = scheduler.schedule()
    if fault == "fail":
        scheduler.fail(RuntimeError())
    elif fault == "lost":
        runner.cells.clear()
        smaller = scheduler.config.cache_groups | {PAGED: blocks_left}
        scheduler.restart(replace(scheduler.config, cache_groups=smaller))
    elif slices:
        scheduler.retry_smaller(MemoryError())


def drain(scheduler, runner, *arrivals):
    for each in arrivals:
        scheduler.add(each)
    for _ in range(10_000):
        if not (scheduler.running or scheduler.waiting):
            return
        step(scheduler, runner)
    raise AssertionError("the scheduler makes no progress")
