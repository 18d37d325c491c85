"""One call of `Engine.generate` or `chat`: whole or streamed, on a thread or an event loop."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeAlias

from tqdm import tqdm

from backends.contract.receipt import conflict
from backends.contract.sglang import sglang_result
from backends.offline.arguments import Work
from backends.offline.batch import Batch, Update

if TYPE_CHECKING:
    from backends.offline.versions import Version

Result: TypeAlias = dict[str, Any]
OnResult: TypeAlias = Callable[[int, Result], object]
_PROGRESS_AFTER_SECONDS = 2


def progress_bar(total: int, *, is_shown: bool) -> tqdm[Any]:
    return tqdm(total=total, delay=_PROGRESS_AFTER_SECONDS, disable=not is_shown or total <= 1)


class Call:
    """Runs a call's work, and gives the results in SGLang's shape."""

    def __init__(
        self,
        engine: object,
        version: Version,
        work: Work,
        *,
        stream: bool,
        progress: bool,
        on_result: OnResult | None,
    ) -> None:
        # An engine that nothing refers to shuts down, and a stream may be the last that does.
        self._engine = engine
        self._version = version
        model = version.model
        self._work = work
        self._streams = stream
        self._shows_progress = progress
        self._on_result = on_result
        self._with_text = model.tokenizer is not None
        counts = (request.choices for request in work.requests)
        *self._first_places, self._total = accumulate(counts, initial=0)
        for receipt in work.receipts:
            if causes := receipt.model_differences(model.identity, model.identity_parts):
                raise conflict(causes)
        self._batch = Batch(model, work.requests, streams=stream)

    def run(self) -> Any:
        """Return the stream, or else wait for all results."""
        if self._streams:
            return self._stream()
        results: list[Any] = [None] * self._total
        with self._bar() as bar, closing(self._batch.updates()) as updates:
            for place, result in map(self._placed, updates):
                results[place] = result
                bar.update()
                self._hand_over(place, result)
        return self._list_or_only(results)

    async def async_run(self) -> Any:
        if self._streams:
            return self._async_stream()
        results: list[Any] = [None] * self._total
        with self._bar() as bar:
            async with aclosing(self._batch.async_updates(self._placed)) as updates:
                async for place, result in updates:
                    results[place] = result
                    bar.update()
                    self._hand_over(place, result)
        return self._list_or_only(results)

    def _stream(self) -> Generator[Result]:
        with closing(self._batch.updates()) as updates:
            for place, result in map(self._placed, updates):
                self._hand_over(place, result)
                yield result | {"index": place}

    async def _async_stream(self) -> AsyncGenerator[Result]:
        async with aclosing(self._batch.async_updates(self._placed)) as updates:
            async for place, result in updates:
                self._hand_over(place, result)
                yield result | {"index": place}

    def _placed(self, update: Update) -> tuple[int, Result]:
        """Return a choice's place in the flat list of results, and its result."""
        number, choice = update
        result = sglang_result(self._work.requests[number], choice, with_text=self._with_text)
        result["meta_info"] |= self._version.model.versions
        place = self._first_places[number] + choice.index
        if self._work.receipts and choice.receipt:
            causes = self._work.receipts[place].differences(choice.receipt)
            if causes:
                raise conflict(causes)
        return place, result

    def _hand_over(self, place: int, result: Result) -> None:
        if self._on_result and result["meta_info"]["finish_reason"]:
            self._on_result(place, result)

    def _bar(self) -> tqdm[Any]:
        return progress_bar(self._total, is_shown=self._shows_progress)

    def _list_or_only(self, results: list[Result]) -> Any:
        return results if self._work.is_batch or self._total > 1 else results[0]
