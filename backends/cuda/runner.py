"""Runs the scheduler's steps on a GPU."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from backends.contract.errors import one_line
from backends.contract.sampling import PROCESSED_LOGPROBS, SamplingParams
from backends.cuda.adapters import has_adapters
from backends.cuda.attention_plan import Integers
from backends.cuda.cross_cache import wants_queries
from backends.cuda.gpu import Gpu
from backends.cuda.media import may_have_features
from backends.cuda.merging import merge_products
from backends.cuda.ops import decoder_handlers
from backends.cuda.ops.launcher import DecoderLauncher, Rows
from backends.cuda.pooling import launch_pooling
from backends.cuda.products import counts_with_new_kernels
from backends.cuda.sampler import Pending, Sampler
from backends.models.decoder import Decoder
from backends.runtime.evaluation import DecoderEvaluation
from backends.runtime.fusion import fuse
from backends.runtime.group import Group
from backends.runtime.sequence_context import SequenceContext
from backends.runtime.sizing import Sizes
from scheduler.arithmetic import ceil_div
from scheduler.config import BLOCK_SIZE
from scheduler.step import NO_STATE, Slice, SliceResult, StepTooLargeError

LARGEST_GRAPH = 512


def graph_sizes(most_rows: int) -> list[int]:
    """Return the numbers of rows for which steps are captured as CUDA graphs."""
    largest = min(most_rows, LARGEST_GRAPH)
    sizes = 1, 2, 4, 8, *range(16, 256, 16), *range(256, largest, 32)
    return [*(size for size in sizes if size < largest), largest]


class _LaunchedStep(NamedTuple):
    step: list[Slice]
    wait: Pending


class CudaRunner:
    """Launches a decoder's kernels for each step, or replays a CUDA graph of them.

    `bounds` size its buffers. Until `allocate` gives it a cache, it can only `rehearse`.
    """

    def __init__(
        self,
        decoder: Decoder,
        *,
        gpu: Gpu,
        group: Group,
        dtype: torch.dtype,
        bounds: Sizes,
        logits_chunk_size: int,
        cross_slots: int = 0,
    ) -> None:
        self._gpu = gpu
        self._bounds = bounds
        self._chunk_size = logits_chunk_size
        self._decoder = decoder = merge_products(fuse(decoder, group))
        self._launcher = launcher = DecoderLauncher(decoder, gpu, group, dtype, bounds, cross_slots)
        self.cross_cache = launcher.cross_cache
        self._evaluation = DecoderEvaluation(decoder, decoder_handlers(launcher))
        self._sampler = Sampler(
            gpu, self._head, decoder.vocabulary, launcher.last_tokens, logits_chunk_size
        )
        self._graphs: dict[int, Callable[[], torch.Tensor]] = {}
        self._graph_sizes: list[int] = []
        self._ahead: _LaunchedStep | None = None

    def rehearse(self, rows: int, typical_p: float | None = None) -> None:
        """Run a step of `rows` rows that uses every kernel, but for one order of the filters."""
        vocabulary = self._decoder.vocabulary
        length = self._bounds.context_length
        params = SamplingParams(
            top_k=vocabulary // 8 + 2,
            top_p=0.5,
            presence_penalty=1,
            logit_bias={0: 1},
            typical_p=typical_p,
            logprobs_mode=PROCESSED_LOGPROBS,
        )
        first_timestamp = vocabulary // 2 if self.cross_cache.memory else 0
        lengths = [min(length, rows - first) for first in range(0, rows, length)]
        step = []
        for end in lengths[: self._launcher.batch.max_slices]:
            table = array("i", [0]) * ceil_div(end, BLOCK_SIZE)
            first_logits = max(0, end - self._chunk_size)
            prompt = Slice(
                tokens=array("i", [0]) * end,
                prompt_length=end,
                start=0,
                end=end,
                logits_from=first_logits,
                logits_end=end,
                sample_from=first_logits,
                block_tables=(table,) * self._launcher.cache.layout.table_count,
                context=SequenceContext(params, 0, logprobs=1, first_timestamp=first_timestamp),
                states=((0, NO_STATE), (end, 0)),
            )
            step.append(prompt)
        self._run(step)
        for slice_ in step:
            self.release(slice_.context)

    def compile_kernels(self) -> None:
        """Meet every tile shape now, so that no request waits for the compiler."""
        matrices = self._launcher.weights.matrices.values()
        most = self._bounds.scheduler.max_num_batched_tokens
        dtype = self._launcher.dtype
        for rows in counts_with_new_kernels(matrices, dtype, most):
            self.rehearse(rows)
        self.rehearse(1, typical_p=0.5)

    def allocate(self, sizes: Sizes, graphs: list[int]) -> None:
        """Make the cache, and capture a step for each number of rows in `graphs`."""
        config = sizes.scheduler
        batch = self._launcher.batch
        self._launcher.cache.allocate(config.cache_groups)
        batch.media.shorten(sizes.context_length)
        # The largest goes first, so that the others fit in its memory.
        for size in reversed(graphs):
            batch.load([], size)
            self._graphs[size] = self._gpu.capture(self._forward)
        self._graph_sizes = graphs

    def execute(self, step: list[Slice]) -> Sequence[SliceResult]:
        with self._gpu.current():
            try:
                return self._run(step)
            except torch.OutOfMemoryError as error:
                cause = one_line(error)
            # Outside the handler, whose traceback holds the failed step's tensors.
            self._ahead = None
            self._sampler.slots.forget_counts()
            self._launcher.adapters.forget()
            self._gpu.release()
            raise StepTooLargeError(cause)

    def release(self, context: SequenceContext) -> None:
        self._sampler.slots.release(context)

    def close(self) -> None:
        self._graphs.clear()
        self.cross_cache.memory.clear()
        del self._ahead, self._evaluation, self._launcher, self._sampler
        self._gpu.release()

    def _run(self, step: list[Slice]) -> Sequence[SliceResult]:
        """Launch what is not running yet and the next step's slices, then wait for this step."""
        early = self._ahead
        self._ahead = None
        launched_early = {id(slice_) for slice_ in early.step} if early else set()
        rest = [slice_ for slice_ in step if id(slice_) not in launched_early]
        launches = []
        if early and len(rest) < len(step):
            launches.append(early)
        if rest:
            launches.append(self._launch(rest))

        # The GPU works on these while this step's tokens are handed on.
        ahead = [slice_.ahead for slice_ in step if slice_.ahead]
        # The host cannot look n-grams up before it knows the tokens.
        if ahead and not self._launcher.ngram_rows:
            # A negative id stands for the token that was last drawn in a batch slot.
            self._ahead = self._launch(ahead, -1 - self._sampler.slots.of(ahead))

        results: dict[int, SliceResult] = {}
        for launched in launches:
            results.update(zip(map(id, launched.step), launched.wait(), strict=True))
        return [results[id(slice_)] for slice_ in step]

    def _launch(self, step: list[Slice], tokens: Integers | None = None) -> _LaunchedStep:
        hidden = self._hidden_states(step, tokens)
        pooling = self._decoder.selection.pooling
        if pooling:
            return _LaunchedStep(step, launch_pooling(self._gpu, self._head, pooling, step, hidden))
        return _LaunchedStep(step, self._sampler.launch(step, hidden))

    def _hidden_states(self, step: list[Slice], tokens: Integers | None) -> torch.Tensor:
        """Run the layers, by the smallest CUDA graph that fits if there is one."""
        rows = sum([slice_.end - slice_.start for slice_ in step])
        for op, embedded in self._launcher.ngram_rows.items():
            embedded[:rows] = self._gpu.upload(op.table.embed(step))
        if wants_queries(step):
            self._launcher.batch.load(step, 0, tokens)
            with self.cross_cache.copying_queries(step):
                return self._forward()
        if has_adapters(step):
            self._launcher.batch.load(step, 0, tokens)
            with self._launcher.adapters.applied_to(step):
                return self._forward()
        index = bisect_left(self._graph_sizes, rows)
        if index == len(self._graph_sizes) or may_have_features(step):
            self._launcher.batch.load(step, 0, tokens)
            return self._forward()
        padded = self._graph_sizes[index]
        self._launcher.batch.load(step, padded, tokens)
        return self._graphs[padded]()

    def _forward(self) -> torch.Tensor:
        return self._evaluation.hidden_states().values

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._evaluation.head(Rows(hidden)).values
