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
from scheduler.arithmetic import ceil_div
from scheduler.cache.kinds import RECURRENT
from scheduler.cache.pool import BlockPool
from scheduler.sequence import Sequence
from scheduler.step import NO_STATE, Slice, StatePath

# Drafting happens only in small batches, so few sequences ever need the draft model at once.
_SEQUENCES = 4
_CATCH_UP_TOKENS = 256
# A recurrent model's drafted tokens go to this slot, so a sequence's own is never rolled back.
_SCRATCH_SLOT = 0


@dataclass
class _DraftSequence:
    """The draft model's copy of a sequence: the tokens that its blocks hold."""

    context: SequenceContext
    tokens: array[int] = field(default_factory=lambda: array("i"))
    block_table: array[int] = field(default_factory=lambda: array("i"))
    # How many of them are known to be the served sequence's too.
    agreed: int = 0
    # Of a recurrent model: the slot with the state after the `agreed` tokens.
    slot: int = NO_STATE


def draft_options(options: LocalOptions) -> LocalOptions:
    """Return the options with which a served model's draft model is loaded."""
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
    """Open the draft model's files, and check its tokenizer against the served model's."""
    draft = open_source(draft_options(options))
    ours = source.tokenizer
    theirs = draft.tokenizer
    if ours and theirs and ours.fast.get_vocab() != theirs.fast.get_vocab():
        raise _other_vocabulary(options)
    return draft


def plan_draft(draft: ModelSource, options: LocalOptions) -> list[ModelPart]:
    from backends.cpu.loading import plan_on_cpu

    parts = plan_on_cpu(draft.decoder, draft_options(options), pages_windows=False)
    return [replace(part, name=f"draft model's {part.name}") for part in parts]


def _other_vocabulary(options: LocalOptions) -> StartupError:
    return StartupError(f"the draft model {options.draft_model} has another vocabulary")


class ModelDrafter:
    """Proposes a sequence's next tokens by running the draft model on a copy of it."""

    def __init__(self, draft: ModelSource, target: LoadedRunner, options: LocalOptions) -> None:
        if target.details["device"] != "cpu":
            raise StartupError("a draft model runs only beside a model on the CPU")
        if draft.decoder.vocabulary != target.vocabulary:
            raise _other_vocabulary(options)
        from backends.cpu.loading import load_on_cpu

        self._loaded = load_on_cpu(draft.decoder, draft_options(options), pages_windows=False)
        self._sizes = self._loaded.sizes
        self._pool = BlockPool(self._sizes.scheduler.blocks)
        slots = self._sizes.scheduler.cache_groups.get(RECURRENT, 0)
        self._free_slots = list(range(_SCRATCH_SLOT + 1, slots))
        # A recurrent model needs a slot for each copy.
        self._most_copies = min(_SEQUENCES, len(self._free_slots)) if slots else _SEQUENCES
        # The one that was used longest ago comes first.
        self._copies: OrderedDict[weakref.ref[Sequence], _DraftSequence] = OrderedDict()

    def close(self) -> None:
        self._loaded.runner.close()

    def propose(self, sequence: Sequence, limit: int) -> array[int]:
        """Return up to `limit` tokens that probably come next."""
        length = len(sequence.tokens)
        if sequence.context.media or length + limit > self._sizes.context_length:
            return array("i")
        copy = self._copy_of(sequence, length + limit)
        start = _reusable_length(copy, sequence)
        tokens = sequence.tokens[: start + _CATCH_UP_TOKENS]
        copy.tokens = tokens
        copy.agreed = len(tokens)
        if len(tokens) < length:
            # A long prompt is caught up over several steps, so that no stream pauses for it.
            self._run(copy, sequence, start, samples=False)
            return array("i")
        for _ in range(limit):
            token = self._run(copy, sequence, start, samples=True)
            if token < 0:
                break
            start = len(tokens)
            tokens.append(token)
        # The last drafted token has not been computed.
        copy.tokens = tokens[:start]
        copy.agreed = min(copy.agreed, start)
        return tokens[length:]

    def _run(self, copy: _DraftSequence, sequence: Sequence, start: int, *, samples: bool) -> int:
        """Compute the copy from `start` on. Return the sampled token, or -1 if there is none."""
        end = len(copy.tokens)
        slice_ = Slice(
            tokens=copy.tokens,
            prompt_length=sequence.prompt_length,
            start=start,
            end=end,
            logits_from=end - 1 if samples else end,
            logits_end=end,
            sample_from=end - 1,
            block_tables=(copy.block_table,),
            context=copy.context,
            states=_state_path(copy, start, end),
        )
        [tokens] = self._loaded.runner.execute([slice_])
        assert isinstance(tokens, list)
        return tokens[0].id if samples else -1

    def _copy_of(self, sequence: Sequence, length: int) -> _DraftSequence:
        """Return the sequence's copy with blocks for `length` tokens, evicting others for it."""
        key = weakref.ref(sequence)
        # With the same noise, the two models agree as often as their distributions allow.
        context = replace(sequence.context, logprobs=None, probe_ids=(), allowed_tokens=None)
        copy = self._copies.pop(key, None) or _DraftSequence(context)
        missing_blocks = ceil_div(length, self._sizes.scheduler.block_size) - len(copy.block_table)
        while self._copies:
            if len(self._copies) < self._most_copies and missing_blocks <= self._pool.free:
                break
            self._evict_oldest()
        if copy.slot == NO_STATE and self._free_slots:
            copy.slot = self._free_slots.pop()
        copy.block_table.extend(self._pool.allocate() for _ in range(missing_blocks))
        self._copies[key] = copy
        return copy

    def _evict_oldest(self) -> None:
        _, oldest = self._copies.popitem(last=False)
        self._pool.release(oldest.block_table)
        self._loaded.runner.release(oldest.context)
        if oldest.slot != NO_STATE:
            self._free_slots.append(oldest.slot)


def _reusable_length(copy: _DraftSequence, sequence: Sequence) -> int:
    """Return how many positions of the copy need not be computed again."""
    # The last token is always computed, since the first draft comes of it.
    most = len(sequence.tokens) - 1
    if copy.slot != NO_STATE:
        # A recurrent state cannot be cut back.
        return copy.agreed if copy.agreed <= most else 0
    end = min(len(copy.tokens), most)
    for position in range(copy.agreed, end):
        if copy.tokens[position] != sequence.tokens[position]:
            return position
    return end


def _state_path(copy: _DraftSequence, start: int, end: int) -> StatePath:
    """Return the slots that a recurrent model reads at `start` and writes at `end`."""
    if copy.slot == NO_STATE:
        return ()
    if start > copy.agreed:
        source = _SCRATCH_SLOT
    elif start > 0:
        source = copy.slot
    else:
        source = NO_STATE
    target = _SCRATCH_SLOT if end > copy.agreed else copy.slot
    return (start, source), (end, target)
