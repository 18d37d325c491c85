"""The batching policy: which tokens the next step computes, and what its results mean."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from typing import Any

from scheduler.admission import Admission, Candidate
from scheduler.ahead import RunAhead
from scheduler.awaiting import Awaiting
from scheduler.cache.coordinator import Cache, CopyBlock
from scheduler.config import SchedulerConfig
from scheduler.guide import NO_DRAFT
from scheduler.running import RunningSet
from scheduler.sequence import Finish, Sequence
from scheduler.speculation import MOST_SEQUENCES, Speculation, count_accepted, wanted_of_guide
from scheduler.stats import Stats
from scheduler.step import Pooled, Slice, SliceResult, Token
from scheduler.step_costs import StepCosts
from scheduler.waiting import WaitingQueue

# Smaller chunks of a prompt would spend their time on reading the weights.
SMALLEST_PACED_CHUNK = 32


class Scheduler:
    """Lets every sequence's computed count catch up with its length, under one token budget.

    A step is `schedule`, then the runner's `execute`, then `commit` and `look_ahead`. If the
    runner raises, `fail`, `retry_smaller` or `restart` takes the place of `commit`.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        speculation: Speculation | None = None,
        release: Callable[[Any], None] | None = None,
        copy_block: CopyBlock | None = None,
    ) -> None:
        """`release` gets the context of each sequence that stops running.

        Without `copy_block`, prompts that fork inside a block each compute that block's start.
        """
        self.config = config
        self.cache = Cache(config, copy_block)
        self.stats = Stats()
        self.waiting = WaitingQueue()
        self.running = RunningSet()
        self.awaiting = Awaiting()
        # The speed of the last step that had a prompt, or 0.
        self.seconds_per_token = 0.0
        # The duration of the last step.
        self.step_seconds = 0.0
        self._speculation = speculation
        self._release = release
        self._ahead = RunAhead()
        self._token_budget = config.max_num_batched_tokens
        # The most prompt tokens in a step for which a stream is waiting. `pace` adjusts it.
        self._paced_chunk = 2 * SMALLEST_PACED_CHUNK

        # The step under way: how many tokens each sequence has in it.
        self._scheduled: dict[Sequence, int] = {}
        self._running_before_step = 0
        # The sequences that the last step gave new tokens.
        self._advanced: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        if not (self.running or self.waiting):
            # `retry_smaller` may have lowered it.
            self._token_budget = self.config.max_num_batched_tokens
        self.waiting.add(sequence)
        self.awaiting.add(sequence)

    def finish(self, sequence: Sequence, reason: Finish, error: Exception | None = None) -> None:
        if sequence.finished:
            return
        sequence.finished = True
        self.waiting.discard(sequence)
        self.awaiting.discard(sequence)
        self._stop_running(sequence)
        if self._speculation:
            self._speculation.note_finished(sequence, has_failed=reason is Finish.ERROR)
        sequence.listener.on_finish(reason, error)

    def schedule(self) -> list[Slice]:
        """Plan the next step: decodes, then prompts under way, then newcomers, then drafts."""
        self._scheduled = {}
        for sequence, error in self.awaiting.failures().items():
            self.finish(sequence, Finish.ERROR, error)
        self.cache.announce_computed()
        if self.waiting:
            for victim in self._admission().victims():
                self._preempt(victim)

        self._running_before_step = len(self.running)
        preemptions_before = self.stats.preemptions
        self._schedule_decodes()
        budget = self._schedule_prefills()
        # Only now, when none of them can be preempted any more.
        for sequence, count in self._scheduled.items():
            self.cache.publish(sequence, sequence.computed + count)

        cache_is_full = self.stats.preemptions > preemptions_before
        if self.waiting and not cache_is_full:
            self._admit_waiting(budget)
        if self._speculation and not self.waiting:
            self._add_drafts()

        step = {sequence: self._slice(sequence) for sequence in self._scheduled}
        if self.config.run_ahead_after:
            self._ahead.promise(step, self.cache, self.config.run_ahead_after)
        return list(step.values())

    def commit(self, results: Iterable[SliceResult]) -> None:
        """Take the runner's result for each slice of the step."""
        self._advanced = []
        for (sequence, count), result in zip(self._scheduled.items(), results, strict=True):
            self.stats.computed_tokens += count
            try:
                if isinstance(result, Pooled):
                    sequence.listener.on_pooled(result)
                    self._advance(sequence, count, [])
                else:
                    self._advance(sequence, count, result)
            except Exception as error:
                self.finish(sequence, Finish.ERROR, error)
        self._scheduled = {}
        self.cache.end_step(succeeded=True)
        self.stats.steps += 1

    def look_ahead(self) -> None:
        """Guess the next tokens of the sequences that have advanced, and start on their masks.

        A drafter takes time, so a step's tokens should be sent on before this.
        """
        advanced = self._advanced
        self._advanced = []
        drafting = []
        if self._speculation and self._has_few_decodes_only():
            drafting = [each for each in advanced if not each.guide or each.guide.is_foreseeable]
            errors = self._speculation.guess(drafting, len(self.running), self.cache)
            for sequence, error in errors.items():
                self.finish(sequence, Finish.ERROR, error)
        for sequence in advanced:
            if sequence.guide and not sequence.finished:
                wanted = NO_DRAFT
                if sequence in drafting:
                    wanted = wanted_of_guide(sequence, len(self.running), self.step_seconds)
                sequence.guide.look_ahead(wanted)
        self.awaiting.note_advanced(advanced)

    def fail(self, error: Exception) -> None:
        """End the sequences of a step that did not complete."""
        self._undo_step()
        for sequence in self._scheduled:
            self.finish(sequence, Finish.ERROR, error)

    def retry_smaller(self, error: Exception) -> None:
        """Undo a step that did not fit in memory, and halve the steps until the engine idles."""
        rows = sum(self._scheduled.values())
        # A step beyond the budget is one whole run.
        cannot_shrink = rows == 1 or rows > self._token_budget
        if cannot_shrink or not self.config.enable_chunked_prefill:
            self.fail(error)
            return
        self._undo_step()
        self._token_budget = rows // 2
        # A newcomer may count on blocks that a neighbour should have filled in this step.
        while len(self.running) > min(self._token_budget, self._running_before_step):
            self._preempt(self.running.newest)
        # A recurrent state is updated in place, so the step may have left it anywhere.
        if self.cache.recurrent:
            for sequence in reversed(list(self._scheduled)):
                self._preempt(sequence)

    def restart(self, config: SchedulerConfig) -> None:
        """Carry on with an empty cache. Every sequence keeps the tokens it has."""
        self._undo_step()
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)
        self.config = config
        self.cache = Cache(config)
        self._token_budget = config.max_num_batched_tokens

    def pace(self, seconds: float) -> None:
        """Learn from the step's duration how much prompt fits between two tokens of a stream."""
        self.step_seconds = seconds
        if self._speculation:
            self._learn_costs(self._speculation.costs, seconds)
        has_prompt = max(self._scheduled.values()) >= SMALLEST_PACED_CHUNK
        if not has_prompt or seconds <= 0:
            return
        tokens_per_second = sum(self._scheduled.values()) / seconds
        self.seconds_per_token = 1 / tokens_per_second
        tokens_in_a_pause = int(tokens_per_second * self.config.max_pause_seconds)
        self._paced_chunk = max(SMALLEST_PACED_CHUNK, tokens_in_a_pause)

    def _learn_costs(self, costs: StepCosts, seconds: float) -> None:
        if all(count == sequence.drafted + 1 for sequence, count in self._scheduled.items()):
            costs.note_decodes(len(self._scheduled), sum(self._scheduled.values()), seconds)
        else:
            costs.note_prompt()

    def _has_few_decodes_only(self) -> bool:
        """Tell whether the next step may be bound by memory, which makes drafts cheap."""
        if self.waiting or not 0 < len(self.running) <= MOST_SEQUENCES:
            return False
        return all(sequence.uncomputed == 1 for sequence in self.running)

    def _admission(self) -> Admission:
        # Every running sequence must be able to have a token in each step.
        batch_slots = min(self.config.max_num_seqs, self._token_budget)
        return Admission(self.cache, self.running, self.waiting, batch_slots)

    def _schedule_decodes(self) -> None:
        decoding = [sequence for sequence in self.running if sequence.uncomputed == 1]
        for sequence in decoding:
            if not sequence.is_blocked:
                self._schedule_or_preempt(sequence, 1)

    def _schedule_prefills(self) -> int:
        """Share the token budget among the prompts under way. Return what is left of it."""
        budget = self._token_budget - len(self._scheduled)
        has_streams = any(sequence.generated for sequence in self._scheduled)
        if has_streams and self.config.enable_chunked_prefill:
            budget = min(budget, self._paced_chunk)
        prompts = [sequence for sequence in self.running if sequence.uncomputed > 1]
        # A whole run may never fit a share, so the oldest prompt that has reached one goes first.
        for sequence in [sequence for sequence in prompts if sequence.least_slice > 1]:
            if not self._has_room_for(sequence.least_slice):
                # No prompt goes on until enough decodes have ended.
                return 0
            count = _chunk(sequence, budget // len(prompts)) or sequence.least_slice
            prompts.remove(sequence)
            if self._schedule_or_preempt(sequence, count):
                budget = max(0, budget - count)
                break
        prompts += self._admit_short_prompts(prompts, budget)
        # The shortest go first, so that what they leave of their share goes to the longer ones.
        prompts.sort(key=lambda sequence: sequence.uncomputed)
        for index, sequence in enumerate(prompts):
            even_share = budget // (len(prompts) - index)
            count = _chunk(sequence, even_share)
            if count and self._schedule_or_preempt(sequence, count):
                budget -= count
        return budget

    def _has_room_for(self, count: int) -> bool:
        """Tell whether a run fits the step. Alone, it may pass a budget that has been lowered."""
        return not self._scheduled or sum(self._scheduled.values()) + count <= self._token_budget

    def _admit_short_prompts(self, under_way: list[Sequence], budget: int) -> list[Sequence]:
        """Let much shorter prompts share the steps of a long one.

        Others wait for it: that is the quicker order on average, and they may have its prefix.
        """
        remaining = [sequence.uncomputed for sequence in under_way]
        if not self.waiting or sum(remaining) < budget:
            return []
        most_tokens = min(remaining, default=0) // 2
        room = budget // 2
        admission = self._admission()
        admitted = []
        while room > 0:
            candidate = admission.next_to_start(most_tokens)
            if candidate is None:
                break
            admitted.append(self._admit(candidate))
            room -= candidate.uncomputed
        return admitted

    def _schedule_or_preempt(self, sequence: Sequence, count: int) -> bool:
        """Schedule `count` tokens. Return False if the sequence was preempted instead."""
        while sequence in self.running:
            full_group = self.cache.short_of_blocks(sequence, sequence.computed + count)
            if full_group is None:
                self._reserve(sequence, count)
                return True
            self._preempt(self.running.victim_for_growth(full_group))
        return False

    def _admit_waiting(self, budget: int) -> None:
        admission = self._admission()
        while budget > 0:
            candidate = admission.next_to_start()
            if candidate is None:
                break
            if candidate.uncomputed > budget and not self.config.enable_chunked_prefill:
                break
            least = len(candidate.sequence.whole_runs.around(candidate.prefix.length))
            if least > budget and not self._has_room_for(least):
                break
            sequence = self._admit(candidate)
            count = _chunk(sequence, budget) or least
            self._reserve(sequence, count)
            self.cache.publish(sequence, sequence.computed + count)
            budget -= count

    def _add_drafts(self) -> None:
        for sequence, count in self._scheduled.items():
            if sequence.uncomputed > 1:
                continue
            draft = sequence.guide.draft() if sequence.guide else sequence.guess
            if not draft:
                continue
            spare_rows = self._token_budget - sum(self._scheduled.values())
            room = max(0, self.cache.room_for_drafts(sequence))
            draft = draft[: min(spare_rows, room)]
            if sequence not in self._ahead.promised:
                sequence.tokens.extend(draft)
                sequence.drafted = len(draft)
                self._reserve(sequence, count + len(draft))
            elif draft:
                self._ahead.wanting_drafts.add(sequence)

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
        end = sequence.computed + count
        self.cache.reserve(sequence, end)
        self._scheduled[sequence] = count
        sequence.reached = max(sequence.reached, end)

    def _preempt(self, sequence: Sequence) -> None:
        self._scheduled.pop(sequence, None)
        self._stop_running(sequence)
        self.waiting.add(sequence, first=True)
        self.stats.preemptions += 1

    def _stop_running(self, sequence: Sequence) -> None:
        if sequence not in self.running:
            return
        self.running.remove(sequence)
        self._ahead.promised.pop(sequence, None)
        if self._release:
            self._release(sequence.context)
        self.cache.free(sequence)

    def _undo_step(self) -> None:
        self.cache.end_step(succeeded=False)
        self._ahead = RunAhead()
        for sequence in self._scheduled:
            sequence.take_draft()
        self.stats.failed_steps += 1

    def _slice(self, sequence: Sequence) -> Slice:
        if sequence in self._ahead.promised:
            return self._ahead.promised[sequence]
        start = sequence.computed
        end = start + self._scheduled[sequence]
        sample_from = len(sequence.tokens) - sequence.drafted - 1
        # A sequence that generates nothing may still have its prompt scored.
        logits_end = end if sequence.max_tokens else min(end, sample_from)
        logits_from = max(start, sequence.first_logits_position)
        return Slice(
            tokens=sequence.tokens,
            prompt_length=sequence.prompt_length,
            start=start,
            end=end,
            logits_from=min(logits_from, logits_end),
            logits_end=logits_end,
            sample_from=sample_from,
            block_tables=sequence.block_tables,
            context=sequence.context,
            states=self.cache.state_path(sequence, end),
        )

    def _advance(self, sequence: Sequence, count: int, results: list[Token]) -> None:
        """Commit one sequence's part of a step, in which it had `count` tokens."""
        draft = sequence.take_draft()
        sampled = _deliver_prompt_scores(sequence, results)
        # The token sampled after the last matching one is right too.
        verified = sampled[: count_accepted(draft, sampled) + 1]
        delivered, has_stopped = self._deliver_tokens(sequence, verified)
        accepted = max(0, delivered - 1)
        self.cache.advance(sequence, count - len(draft), accepted)
        if has_stopped:
            self.finish(sequence, Finish.STOP)
            return
        if draft:
            self.stats.drafts += 1
            self.stats.draft_tokens += len(draft)
            self.stats.accepted_tokens += accepted
        is_past_prompt = sampled or not sequence.uncomputed
        if is_past_prompt and sequence.generated == sequence.max_tokens:
            self.finish(sequence, Finish.LENGTH)
        elif delivered:
            sequence.guess = array("i")
            self._advanced.append(sequence)

    def _deliver_tokens(self, sequence: Sequence, tokens: list[Token]) -> tuple[int, bool]:
        """Append generated tokens. Return how many it took, and whether the sequence stops."""
        for count, token in enumerate(tokens, 1):
            sequence.tokens.append(token.id)
            self.stats.generation_tokens += 1
            if sequence.listener.on_token(token):
                return count, True
            if sequence.guide and not sequence.guide.is_foreseeable:
                # The following tokens may have been sampled under the wrong mask.
                return count, False
        return len(tokens), False


def _chunk(sequence: Sequence, share: int) -> int:
    """Return how many tokens of a prompt fit its share of a step."""
    return sequence.whole_runs.fit(sequence.computed, min(sequence.uncomputed, share))


def _deliver_prompt_scores(sequence: Sequence, results: list[Token]) -> list[Token]:
    """Hand on the results that score given tokens. Return the others, which were sampled."""
    unscored = sequence.given_length - sequence.next_to_score
    if not results or unscored <= 0:
        return results
    scores = results[:unscored]
    sequence.next_to_score += len(scores)
    sequence.listener.on_prompt_scores(scores)
    return results[unscored:]
