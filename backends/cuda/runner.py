"""Runs the scheduler's steps on a GPU."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Callable

import torch

from backends.contract.errors import one_line
from backends.contract.sampling import SamplingParams
from backends.cuda.batch import Batch
from backends.cuda.gpu import Gpu
from backends.cuda.merging import merge_products
from backends.cuda.ops import CudaOps, Rows
from backends.cuda.paged_attention import PagedAttention
from backends.cuda.products import MOST_NARROW_ROWS
from backends.cuda.resident import ResidentWeights
from backends.cuda.sampler import Sampler
from backends.cuda.weights import WeightLoader
from backends.models.decoder import Decoder
from backends.models.ops import Attention
from backends.runtime.evaluation import Evaluation
from backends.runtime.fusion import fuse
from backends.runtime.group import Group
from backends.runtime.jobs import by_slice, jobs_of
from backends.runtime.sequence_context import SequenceContext
from backends.runtime.sizing import BLOCK_SIZE
from scheduler.step import Slice, StepTooLargeError, Token

LARGEST_GRAPH = 256


def graph_sizes(most_rows: int) -> list[int]:
    largest = min(most_rows, LARGEST_GRAPH)
    return [*(size for size in (1, 2, 4, 8, *range(16, largest, 16)) if size < largest), largest]


class CudaRunner:
    """Until `allocate` gives it a cache, it can only `rehearse`."""

    def __init__(
        self,
        decoder: Decoder,
        *,
        gpu: Gpu,
        group: Group,
        dtype: torch.dtype,
        context_length: int,
        max_rows: int,
        max_slices: int,
        logits_chunk_size: int,
    ) -> None:
        self._gpu, self._vocabulary = gpu, decoder.vocabulary
        self._max_rows, self._context_length = max_rows, context_length
        self._chunk_size = logits_chunk_size
        decoder = merge_products(fuse(decoder, group))
        weights = ResidentWeights(decoder, WeightLoader(gpu.device, dtype))
        layers = decoder.each(Attention)
        self._batch = Batch(gpu, layers, context_length, max_rows, max_slices)
        self._attention = PagedAttention(layers, self._batch, dtype, context_length)
        ops = CudaOps(decoder, weights, self._batch, self._attention, dtype, group)
        self._evaluation = Evaluation(decoder, ops.handlers())
        self._sampler = Sampler(gpu, decoder.vocabulary, logits_chunk_size)
        self._graphs: dict[int, Callable[[], torch.Tensor]] = {}
        self._graph_sizes: list[int] = []

    def rehearse(self, rows: int) -> None:
        """Run a step of `rows` rows that uses every kernel, on the spare block."""
        params = SamplingParams(top_k=self._vocabulary // 8, top_p=0.5, presence_penalty=1)
        context = SequenceContext(params, 0, logprobs=1)
        length = min(rows, self._context_length)
        lengths = [min(length, rows - first) for first in range(0, rows, length)]
        step = [self._filler(count) for count in lengths]
        for piece in step:
            piece.context = context
            piece.logits_from = piece.sample_from = max(0, piece.end - self._chunk_size)
        self._run(step)

    def compile_kernels(self) -> None:
        """Meet every tile shape now, so that no request waits for the compiler."""
        for rows in (1, min(MOST_NARROW_ROWS + 1, self._max_rows)):
            self.rehearse(rows)

    def allocate(self, blocks: int, sizes: list[int]) -> None:
        """Make the KV cache, and capture a decode step for each of `sizes`."""
        self._attention.allocate(blocks)
        # The largest goes first, so that the others fit in its memory.
        for size in reversed(sizes):
            self._batch.load([self._filler(1)] * size)
            self._graphs[size] = self._gpu.capture(self._forward)
        self._graph_sizes = sizes

    def execute(self, step: list[Slice]) -> list[list[Token]]:
        with self._gpu.current():
            try:
                return self._run(step)
            except torch.OutOfMemoryError as error:
                cause = one_line(error)
            # Outside the handler, whose traceback holds the failed step's tensors.
            self._gpu.release()
            raise StepTooLargeError(cause)

    def release(self, context: SequenceContext) -> None:
        """Nothing is kept for a sequence but its blocks."""

    def close(self) -> None:
        self._graphs.clear()
        del self._evaluation, self._attention, self._batch
        self._gpu.release()

    def _filler(self, rows: int) -> Slice:
        table = array("i", [self._attention.spare_block]) * -(-rows // BLOCK_SIZE)
        return Slice(array("i", [0]) * rows, rows, 0, rows, rows, rows, rows, table, None)

    def _run(self, step: list[Slice]) -> list[list[Token]]:
        hidden = self._hidden_states(step)

        def logits_of(rows: torch.Tensor) -> torch.Tensor:
            return self._evaluation.logits(Rows(hidden.index_select(0, rows))).floats()

        return by_slice(step, self._sampler.run(jobs_of(step), logits_of))

    def _hidden_states(self, step: list[Slice]) -> torch.Tensor:
        rows = sum(piece.end - piece.start for piece in step)
        fitting = self._graph_sizes[bisect_left(self._graph_sizes, rows) :]
        if not fitting or any(_may_have_features(piece) for piece in step):
            self._batch.load(step)
            return self._forward()
        # A graph has one span a row, which serves drafts and short prompts as well as decodes.
        self._batch.load([*step, *[self._filler(1)] * (fitting[0] - rows)], one_span_a_row=True)
        return self._graphs[fitting[0]]()

    def _forward(self) -> torch.Tensor:
        return self._evaluation.hidden_states().values


def _may_have_features(piece: Slice) -> bool:
    return piece.context.media is not None and piece.start < piece.prompt_length
