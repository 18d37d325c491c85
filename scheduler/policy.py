"""The batching policy: which tokens the next step computes, and what its results mean."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from scheduler.admission import Admission, Candidate
from scheduler.ahead import RunAhead
from scheduler.cache import Cache
from scheduler.config import SchedulerConfig
from scheduler.running import RunningSet
from scheduler.sequence import Finish, Sequence
from scheduler.speculation import Speculation, count_accepted, learn
from scheduler.stats import Stats
from scheduler.step import Slice, Token
from scheduler.waiting import WaitingQueue

log = logging.getLogger("tidemill.engine")

SMALLEST_PACED_CHUNK = 32


class Scheduler:
    """Every sequence's computed count catches up with its length, under one token budget.

    A step has the decodes, then the prompts that are under way, then newcomers.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        speculation: Speculation | None = None,
        release: Callable[[Any], None] = lambda context: None,
    ) -> None:
        """`release` gets the context of each sequence that stops running."""
        self.config, self._speculation, self._release = config, speculation, release
        self.cache = Cache(config)
        self.stats = Stats()
        self.waiting = WaitingQueue()
        self.running = RunningSet()
        self._scheduled: dict[Sequence, int] = {}
        self._ahead = RunAhead()
        self._draft_errors: dict[Sequence, Exception] = {}
        self._may_await: dict[Sequence, Callable[[], Future[Any] | None]] = {}
        self._newly_awaited: list[Future[Any]] = []
        self._running_before_step = 0
        self._budget = config.max_num_batched_tokens
        self._paced_chunk = 2 * SMALLEST_PACED_CHUNK
        # Of the last step that had a prompt, or 0.
        self.seconds_per_token = 0.0

    def add(self, sequence: Sequence) -> None:
        if not (self.running or self.waiting):
            self._budget = self.config.max_num_batched_tokens
        self.waiting.add(sequence)
        if sequence.awaits:
            self._may_await[sequence] = sequence.awaits
            self._newly_awaited += filter(None, [sequence.awaits()])

    def finish(self, sequence: Sequence, reason: Finish, error: Exception | None = None) -> None:
        if sequence.finished:
            return
        sequence.finished = True
        self.waiting.discard(sequence)
        self._may_await.pop(sequence, None)
        self._evict(sequence)
        sequence.listener.on_finish(reason, error)

    def schedule(self) -> list[Slice]:
        self._scheduled, self._draft_errors = {}, {}
        self._end_failed_waits()
        self.cache.hand_over()
        for sequence in self._admission().in_the_way() if self.waiting else ():
            self._preempt(sequence)
        preemptions, self._running_before_step = self.stats.preemptions, len(self.running)
        budget = self._continue_running()
        if self.waiting and self.stats.preemptions == preemptions:
            self._admit_waiting(budget)
        if self._speculation and not self.waiting:
            self._add_drafts(self._speculation)
        promised, counts = self._ahead.promised, self._scheduled.items()
        step = [promised.get(each) or self._slice(each, count) for each, count in counts]
        if after := self.config.run_ahead_after:
            self._ahead.promise(self._scheduled, step, self.cache, after)
        return step

    def awaited(self) -> list[Future[Any]]:
        """What newcomers, and the sequences of the last step, have begun to wait for."""
        futures, self._newly_awaited = self._newly_awaited, []
        return futures

    def commit(self, results: list[list[Token]]) -> None:
        for (sequence, count), tokens in zip(self._scheduled.items(), results, strict=True):
            self.stats.computed_tokens += count
            try:
                if sequence in self._draft_errors:
                    raise self._draft_errors[sequence]
                self._advance(sequence, count, tokens)
            except Exception as error:
                self.finish(sequence, Finish.ERROR, error)
        futures = (awaits() for each, awaits in self._may_await.items() if each in self._scheduled)
        self._newly_awaited += filter(None, futures)
        self._scheduled = {}
        self.cache.settle(computed=True)
        self.stats.steps += 1

    def fail(self, error: Exception) -> None:
        """End the sequences of a step that did not complete, and trust none of its blocks."""
        self._retract()
        for sequence in self._scheduled:
            self.finish(sequence, Finish.ERROR, error)

    def retry_smaller(self, error: Exception) -> None:
        """Undo a step that did not fit in memory, and halve the steps until the engine idles."""
        rows = sum(self._scheduled.values())
        if rows == 1 or not self.config.enable_chunked_prefill:
            return self.fail(error)
        self._retract()
        self._budget = rows // 2
        # A newcomer may count on blocks that a neighbour should have filled in this step.
        while len(self.running) > min(self._budget, self._running_before_step):
            self._preempt(self.running.newest)
        # A recurrent state is updated in place, so the step may have left it anywhere.
        for sequence in reversed(list(self._scheduled)) if self.cache.states else ():
            self._preempt(sequence)

    def restart(self, config: SchedulerConfig) -> None:
        """Carry on with an empty cache. Every sequence keeps the tokens it has."""
        self._retract()
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)
        self.config, self.cache = config, Cache(config)
        self._budget = self.config.max_num_batched_tokens

    def _retract(self) -> None:
        self.cache.settle(computed=False)
        self._ahead = RunAhead()
        for sequence in self._scheduled:
            sequence.take_draft()
        self.stats.failed_steps += 1

    def pace(self, seconds: float) -> None:
        """Learn from the last step how much prompt fits between two tokens of a stream."""
        if max(self._scheduled.values()) >= SMALLEST_PACED_CHUNK and seconds > 0:
            rate = sum(self._scheduled.values()) / seconds
            self.seconds_per_token = 1 / rate
            self._paced_chunk = max(SMALLEST_PACED_CHUNK, int(rate * self.config.max_pause_seconds))

    def _admission(self) -> Admission:
        # Every running sequence must be able to have a token in each step.
        seats = min(self.config.max_num_seqs, self._budget)
        return Admission(self.cache, self.running, self.waiting, seats)

    def _end_failed_waits(self) -> None:
        for sequence, awaits in list(self._may_await.items()):
            awaited = awaits()
            if awaited and awaited.done() and isinstance(error := awaited.exception(), Exception):
                self.finish(sequence, Finish.ERROR, error)

    def _continue_running(self) -> int:
        """Returns the tokens that are left for newcomers."""
        for sequence in [each for each in self.running if each.uncomputed == 1]:
            if not (sequence.awaits and sequence.is_held):
                self._grow(sequence, 1)
        budget = self._budget - len(self._scheduled)
        streams_wait = any(sequence.generated for sequence in self._scheduled)
        if streams_wait and self.config.enable_chunked_prefill:
            budget = min(budget, self._paced_chunk)
        unscheduled = (each for each in self.running if each not in self._scheduled)
        prompts = [each for each in unscheduled if each.uncomputed > 1]
        prompts += self._admit_short_prompts(prompts, budget)
        prompts.sort(key=lambda sequence: sequence.uncomputed)
        for index, sequence in enumerate(prompts):
            if count := min(sequence.uncomputed, budget // (len(prompts) - index)):
                budget -= self._grow(sequence, count)
        # Only now, when none of them can be preempted any more.
        for sequence, count in self._scheduled.items():
            self.cache.offer(sequence, sequence.computed + count)
        return budget

    def _admit_short_prompts(self, under_way: list[Sequence], budget: int) -> list[Sequence]:
        """Much shorter prompts share the steps of a long one. Others wait for it: that is the
        quicker order on average, and they may have its prefix."""
        admitted: list[Sequence] = []
        if not self.waiting or sum(each.uncomputed for each in under_way) < budget:
            return admitted
        most_tokens = min((each.uncomputed for each in under_way), default=0) // 2
        room, admission = budget // 2, self._admission()
        while room > 0 and (candidate := admission.next_to_start(most_tokens)):
            admitted.append(self._admit(candidate))
            room -= candidate.uncomputed
        return admitted

    def _grow(self, sequence: Sequence, count: int) -> int:
        """Schedule `count` tokens, unless the sequence itself must give way for the blocks."""
        while sequence in self.running:
            if not (pages := self.cache.lacking(sequence, sequence.computed + count)):
                self._reserve(sequence, count)
                return count
            self._preempt(self.running.first_to_give_way(pages))
        return 0

    def _admit_waiting(self, budget: int) -> None:
        admission = self._admission()
        while budget and (candidate := admission.next_to_start()):
            if candidate.uncomputed > budget and not self.config.enable_chunked_prefill:
                break
            sequence, count = self._admit(candidate), min(candidate.uncomputed, budget)
            self._reserve(sequence, count)
            self.cache.offer(sequence, sequence.computed + count)
            budget -= count

    def _add_drafts(self, speculation: Speculation) -> None:
        counts = self._scheduled.values()
        if not (allowance := speculation.allowance(counts)):
            return
        for sequence, count in self._scheduled.items():
            spare = min(self._budget - sum(counts), self.cache.room_for_drafts(sequence))
            limit = min(speculation.limit(sequence), allowance, spare)
            if count == sequence.uncomputed and limit > 0:
                try:
                    draft = speculation.drafter.propose(sequence, limit)
                except Exception as error:
                    # It ends after the step, in which a neighbour may count on its blocks.
                    log.exception("Drafting failed; its sequence ends with an error")
                    self._draft_errors[sequence] = error
                    continue
                if sequence in self._ahead.promised:
                    self._ahead.with_drafts.update([sequence] if draft else [])
                    continue
                sequence.tokens.extend(draft)
                sequence.drafted = len(draft)
                self._reserve(sequence, count + len(draft))

    def _admit(self, candidate: Candidate) -> Sequence:
        sequence = candidate.sequence
        self.waiting.take(sequence)
        self.running.add(sequence)
        self.cache.start(sequence, candidate.prefix)
        if not sequence.admitted:
            sequence.admitted = True
            self.stats.prompt_tokens += sequence.prompt_length
            cached = min(sequence.computed, sequence.prompt_length)
            if self.config.enable_prefix_caching:
                self.stats.prefix_cache_queries += sequence.prompt_length
                self.stats.prefix_cache_hits += cached
            sequence.listener.on_admitted(cached)
        return sequence

    def _reserve(self, sequence: Sequence, count: int) -> None:
        self.cache.reserve(sequence, sequence.computed + count)
        self._scheduled[sequence] = count
        sequence.reached = max(sequence.reached, sequence.computed + count)

    def _preempt(self, sequence: Sequence) -> None:
        self._scheduled.pop(sequence, None)
        self._evict(sequence)
        self.waiting.add(sequence, first=True)
        self.stats.preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._ahead.promised.pop(sequence, None)
            self._release(sequence.context)
            self.cache.evict(sequence)

    def _slice(self, sequence: Sequence, count: int) -> Slice:
        start, end = sequence.computed, sequence.computed + count
        sample_from = len(sequence.tokens) - sequence.drafted - 1
        logits_end = end if sequence.max_tokens else min(end, sample_from)
        logits_from = min(max(start, sequence.first_logits_position), logits_end)
        return Slice(
            sequence.tokens,
            sequence.prompt_length,
            start,
            end,
            logits_from,
            logits_end,
            sample_from,
            sequence.block_table,
            sequence.context,
            sequence.window_table if self.cache.window else None,
            self.cache.states.path(sequence, end) if self.cache.states else (),
        )

    def _advance(self, sequence: Sequence, count: int, tokens: list[Token]) -> None:
        draft = sequence.take_draft()
        if tokens and (unscored := sequence.given_length - sequence.next_to_score) > 0:
            scores, tokens = tokens[:unscored], tokens[unscored:]
            sequence.next_to_score += len(scores)
            sequence.listener.on_prompt_scores(scores)
        accepted, kept, stops = count_accepted(draft, tokens), 0, False
        for token in tokens[: accepted + 1]:
            sequence.tokens.append(token.id)
            self.stats.generation_tokens += 1
            if stops := sequence.listener.on_token(token):
                break
            kept += 1
        self.cache.advance(sequence, count - len(draft), min(kept, accepted))
        if stops:
            return self.finish(sequence, Finish.STOP)
        if draft:
            self._count_draft(sequence, len(draft), accepted)
        if sequence.generated == sequence.max_tokens and (tokens or not sequence.uncomputed):
            self.finish(sequence, Finish.LENGTH)

    def _count_draft(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self.stats.drafts += 1
        self.stats.draft_tokens += drafted
        self.stats.accepted_tokens += accepted
        learn(sequence, drafted, accepted)
