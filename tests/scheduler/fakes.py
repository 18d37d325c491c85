"""A runner that keeps tokens where a real one keeps keys, so a paging fault changes its output."""

import threading
import zlib

from scheduler.sequence import Sequence
from scheduler.step import Token

VOCABULARY = 3


def next_token(history):
    return zlib.crc32(bytes(history)) % VOCABULARY


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class PagedRunner:
    def __init__(self, block_size):
        self.block_size, self.cells, self.steps = block_size, {}, []

    def _cell(self, piece, position):
        return piece.block_table[position // self.block_size], position % self.block_size

    def execute(self, step):
        self.steps.append([piece.end - piece.start for piece in step])
        for piece in step:
            for position in range(piece.start, piece.end):
                self.cells[self._cell(piece, position)] = piece.tokens[position]
        return [
            [self._token(piece, at) for at in range(piece.logits_from, piece.logits_end)]
            for piece in step
        ]

    def _token(self, piece, position):
        history = [self.cells[self._cell(piece, at)] for at in range(position + 1)]
        known = position < piece.sample_from
        token = piece.tokens[position + 1] if known else next_token(history)
        return Token(token, logprob=zlib.crc32(bytes(history)))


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


def drain(scheduler, runner, *arrivals):
    for each in arrivals:
        scheduler.add(each)
    for _ in range(10_000):
        if not (scheduler.running or scheduler.waiting):
            return
        step(scheduler, runner)
    raise AssertionError("the scheduler makes no progress")
