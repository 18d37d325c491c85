"""Drafts with a small model that shares the served model's vocabulary."""

from __future__ import annotations

import weakref
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field, replace

from backends.contract.errors import StartupError
from backends.contract.memory import ModelPart
from backends.models.source import ModelSource
from backends.runtime.loaded import LoadedRunner
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from scheduler.cache.kinds import RECURRENT
from scheduler.cache.pool import BlockPool
from scheduler.sequence import Sequence
from scheduler.step import NO_STATE, Slice

# Drafting happens only in small batches, so few sequences ever need the draft model at once.
_SEQUENCES = 4
_CATCH_UP_TOKENS = 256


@dataclass
class _Follower:
    """The draft model's copy of a sequence: the tokens that its blocks hold."""

    context: SequenceContext
    tokens: array[int] = field(default_factory=lambda: array("i"))
    block_table: array[int] = field(default_factory=lambda: array("i"))
    agreed: int = 0
    # Of a recurrent model: the slot with the state after the `agreed` tokens.
    state: int = NO_STATE


def drafters_options(options: LocalOptions) -> LocalOptions:
    return LocalOptions(
        options.draft_model or "",
        device="cpu",
        threads=options.threads,
        max_num_seqs=_SEQUENCES,
        max_num_batched_tokens=_CATCH_UP_TOKENS,
        trust_remote_code=options.trust_remote_code,
        skip_tokenizer_init=options.skip_tokenizer_init,
        download=options.download,
    )


def open_draft(source: ModelSource, options: LocalOptions) -> ModelSource:
    draft = open_source(drafters_options(options))
    ours, theirs = source.tokenizer, draft.tokenizer
    if ours and theirs and ours.fast.get_vocab() != theirs.fast.get_vocab():
        raise _other_vocabulary(options)
    return draft


def plan_draft(draft: ModelSource, options: LocalOptions) -> list[ModelPart]:
    from backends.cpu.loading import plan_on_cpu

    parts = plan_on_cpu(draft.decoder, drafters_options(options), pages_windows=False)
    return [replace(part, name=f"draft model's {part.name}") for part in parts]


def _other_vocabulary(options: LocalOptions) -> StartupError:
    return StartupError(f"the draft model {options.draft_model} has another vocabulary")


class ModelDrafter:
    def __init__(self, draft: ModelSource, target: LoadedRunner, options: LocalOptions) -> None:
        if target.details["device"] != "cpu":
            raise StartupError("a draft model runs only beside a model on the CPU")
        if draft.decoder.vocabulary != target.vocabulary:
            raise _other_vocabulary(options)
        from backends.cpu.loading import load_on_cpu

        self._loaded = load_on_cpu(draft.decoder, drafters_options(options), pages_windows=False)
        self._sizes = self._loaded.sizes
        self._pool = BlockPool(self._sizes.scheduler.blocks)
        # Drafted tokens go to the first slot, so a follower's own never has to be rolled back.
        self._free_states = list(range(1, self._sizes.scheduler.cache_groups.get(RECURRENT, 0)))
        self._most_followers = min(_SEQUENCES, len(self._free_states) or _SEQUENCES)
        self._followers: OrderedDict[weakref.ref[Sequence], _Follower] = OrderedDict()

    def close(self) -> None:
        self._loaded.runner.close()

    def propose(self, sequence: Sequence, limit: int) -> array[int]:
        known = len(sequence.tokens)
        if sequence.context.media or known + limit > self._sizes.context_length:
            return array("i")
        follower = self._follow(sequence, known + limit)
        start = _common_length(follower, sequence.tokens[:-1])
        if follower.state != NO_STATE:
            start = follower.agreed if follower.agreed < known else 0
        tokens = follower.tokens = sequence.tokens[: start + _CATCH_UP_TOKENS]
        follower.agreed = len(tokens)
        if len(tokens) < known:
            # A long prompt is caught up over several steps, so that no stream pauses for it.
            self._run(follower, sequence, start, samples=False)
            return array("i")
        for _ in range(limit):
            if (token := self._run(follower, sequence, start, samples=True)) < 0:
                break
            start = len(tokens)
            tokens.append(token)
        follower.tokens = tokens[:start]
        follower.agreed = min(follower.agreed, start)
        return tokens[known:]

    def _run(self, follower: _Follower, sequence: Sequence, start: int, *, samples: bool) -> int:
        end = len(follower.tokens)
        piece = Slice(
            tokens=follower.tokens,
            prompt_length=sequence.prompt_length,
            start=start,
            end=end,
            logits_from=end - 1 if samples else end,
            logits_end=end,
            sample_from=end - 1,
            block_tables=(follower.block_table,),
            context=follower.context,
        )
        if follower.state != NO_STATE:
            source = 0 if start > follower.agreed else follower.state if start else NO_STATE
            piece.states = (start, source), (end, 0 if end > follower.agreed else follower.state)
        [tokens] = self._loaded.runner.execute([piece])
        assert isinstance(tokens, list)
        return tokens[0].id if samples else -1

    def _follow(self, sequence: Sequence, length: int) -> _Follower:
        key = weakref.ref(sequence)
        # With the same noise, the two models agree as often as their distributions allow.
        context = replace(sequence.context, logprobs=None, probe_ids=())
        follower = self._followers.pop(key, None) or _Follower(context)
        short = -(-length // self._sizes.scheduler.block_size) - len(follower.block_table)
        while self._followers and (
            len(self._followers) >= self._most_followers or short > self._pool.free
        ):
            _, oldest = self._followers.popitem(last=False)
            self._pool.release(oldest.block_table)
            self._loaded.runner.release(oldest.context)
            self._free_states += {oldest.state} - {NO_STATE}
        if follower.state == NO_STATE and self._free_states:
            follower.state = self._free_states.pop()
        follower.block_table.extend(self._pool.allocate() for _ in range(short))
        self._followers[key] = follower
        return follower


def _common_length(follower: _Follower, tokens: array[int]) -> int:
    end = min(len(follower.tokens), len(tokens))
    differing = (at for at in range(follower.agreed, end) if follower.tokens[at] != tokens[at])
    return next(differing, end)
