"""Slices for tests that drive a runner without a scheduler."""

from scheduler.step import Slice


def slice_of(tokens, prompt_length, start, end, sample_from, table, context, states=()):
    """A slice that samples a token at each position from `sample_from` to its end."""
    return Slice(
        tokens=tokens,
        prompt_length=prompt_length,
        start=start,
        end=end,
        logits_from=sample_from,
        logits_end=end,
        sample_from=sample_from,
        block_tables=(table,),
        context=context,
        states=states,
    )
