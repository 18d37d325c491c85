"""The Python API: a model in this process, with no server."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.contract.checks import check_number
from backends.contract.errors import RequestError, StartupError
from backends.contract.output import Delta, join_deltas, receipt_of
from backends.contract.questions import Data
from backends.contract.receipt import Receipt
from backends.contract.request import GenerationRequest, Pooling, PoolingTask
from backends.contract.sampling import SamplingParams
from backends.contract.speech import Transcription
from backends.contract.speech_formats import as_verbose_json
from backends.contract.vectors import FLOATS, ranking
from backends.offline.arguments import Work, chat_work, completion_work, pooling_request
from backends.offline.arrays import Array, plain
from backends.offline.batch import Batch, check_process
from backends.offline.call import Call, OnResult, progress_bar
from backends.offline.deciding import (
    classification,
    classifying_request,
    decision_request,
    decision_result,
)
from backends.offline.seeds import Seeds
from backends.offline.transcribing import Audio, audio_file, transcribe
from backends.runtime.options import FIRST_WEIGHT_VERSION, LocalOptions

if TYPE_CHECKING:
    from backends.local.model import LocalModel
    from backends.offline.versions import Version, Weights

Texts: TypeAlias = str | Sequence[str] | Array
Ids: TypeAlias = Sequence[int] | Array
Receipts: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]] | Array
Sampling: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]] | Array


class Engine:
    """A model in this process. Calls from several threads or tasks share its steps.

    `model` is vLLM's name for `model_path`, and `options` are a backend's config keys. With
    `random_seed`, requests that have no seed of their own repeat from one run of a program to the
    next.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        *,
        model: str | os.PathLike[str] | None = None,
        random_seed: int | None = None,
        **options: Any,
    ) -> None:
        from backends.local.model import load_model
        from backends.offline.versions import Versions

        paths = [path for path in (model_path, model) if path is not None]
        if len(paths) != 1:
            raise StartupError("Engine needs either model_path or model")
        unknown = options.keys() - {setting.name for setting in fields(LocalOptions)}
        if unknown:
            raise StartupError(f"Engine has no option {min(unknown)!r}")
        self._seeds = Seeds(plain(random_seed))
        self._pid = os.getpid()
        options.setdefault("weight_version", FIRST_WEIGHT_VERSION)
        self._versions = Versions(load_model(LocalOptions(os.fspath(paths[0]), **options)))
        self._close = weakref.finalize(self, _close_unless_forked, self._versions.close, self._pid)

    @property
    def fingerprint(self) -> str | None:
        return self._current().model.info.fingerprint

    def generate(
        self,
        prompt: Texts | None = None,
        sampling_params: Sampling | None = None,
        input_ids: Ids | Sequence[Ids] | None = None,
        return_logprob: bool | Sequence[bool] | Array = False,
        logprob_start_len: int | Sequence[int] | Array | None = None,
        top_logprobs_num: int | Sequence[int] | Array | None = None,
        token_ids_logprob: Ids | Sequence[Ids | None] | None = None,
        *,
        text: Texts | None = None,
        adapter: str | None = None,
        receipt: Receipts | None = None,
        stream: bool = False,
        progress: bool = True,
        on_result: OnResult | None = None,
    ) -> Any:
        """Complete prompts, as POST /generate does.

        One prompt gives one result, and several give a list in their order. `on_result` is called
        with each result's place in that list and the result, as it finishes. With `stream`, an
        iterator gives the results so far as they grow, each with its place as `index`.
        """
        read = partial(
            completion_work,
            text if prompt is None else prompt,
            input_ids,
            receipt,
            sampling_params=sampling_params,
            return_logprob=return_logprob,
            logprob_start_len=logprob_start_len,
            top_logprobs_num=top_logprobs_num,
            token_ids_logprob=token_ids_logprob,
        )
        return self._run(read, adapter, stream=stream, progress=progress, on_result=on_result)

    async def async_generate(
        self,
        prompt: Texts | None = None,
        sampling_params: Sampling | None = None,
        input_ids: Ids | Sequence[Ids] | None = None,
        return_logprob: bool | Sequence[bool] | Array = False,
        logprob_start_len: int | Sequence[int] | Array | None = None,
        top_logprobs_num: int | Sequence[int] | Array | None = None,
        token_ids_logprob: Ids | Sequence[Ids | None] | None = None,
        *,
        text: Texts | None = None,
        adapter: str | None = None,
        receipt: Receipts | None = None,
        stream: bool = False,
        progress: bool = True,
        on_result: OnResult | None = None,
    ) -> Any:
        """Do as `generate`, without blocking the event loop. A stream is an async iterator."""
        read = partial(
            completion_work,
            text if prompt is None else prompt,
            input_ids,
            receipt,
            sampling_params=sampling_params,
            return_logprob=return_logprob,
            logprob_start_len=logprob_start_len,
            top_logprobs_num=top_logprobs_num,
            token_ids_logprob=token_ids_logprob,
        )
        return await self._async_run(
            read, adapter, stream=stream, progress=progress, on_result=on_result
        )

    def chat(
        self,
        messages: Sequence[Any] | Array,
        sampling_params: Sampling | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | Array | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        thinking_budget: int | None = None,
        adapter: str | None = None,
        receipt: Receipts | None = None,
        stream: bool = False,
        progress: bool = True,
        on_result: OnResult | None = None,
        **logprob_arguments: Any,
    ) -> Any:
        """Answer one conversation or a list of them. Otherwise like `generate`."""
        read = partial(
            chat_work,
            messages,
            chat_template_kwargs,
            tools,
            tool_choice,
            parallel_tool_calls,
            thinking_budget,
            receipt,
            sampling_params=sampling_params,
            **logprob_arguments,
        )
        return self._run(read, adapter, stream=stream, progress=progress, on_result=on_result)

    async def async_chat(
        self,
        messages: Sequence[Any] | Array,
        sampling_params: Sampling | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | Array | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        thinking_budget: int | None = None,
        adapter: str | None = None,
        receipt: Receipts | None = None,
        stream: bool = False,
        progress: bool = True,
        on_result: OnResult | None = None,
        **logprob_arguments: Any,
    ) -> Any:
        """Do as `chat`, without blocking the event loop. A stream is an async iterator."""
        read = partial(
            chat_work,
            messages,
            chat_template_kwargs,
            tools,
            tool_choice,
            parallel_tool_calls,
            thinking_budget,
            receipt,
            sampling_params=sampling_params,
            **logprob_arguments,
        )
        return await self._async_run(
            read, adapter, stream=stream, progress=progress, on_result=on_result
        )

    def embed(
        self,
        texts: Texts | Sequence[Ids],
        *,
        dimensions: int | None = None,
        input_type: str | None = None,
        truncate: bool = False,
        adapter: str | None = None,
        progress: bool = True,
    ) -> NDArray[np.float32]:
        """Return one vector for one text, or else a row for each text or list of token ids."""
        version = self._current(adapter)
        model = version.model
        texts = plain(texts)
        pooling = Pooling(input_type=input_type, dimensions=plain(dimensions), truncate=truncate)
        results = _pool(model, [texts] if isinstance(texts, str) else texts, pooling, progress)
        if not results:
            return np.empty((0, pooling.dimensions or model.loaded.vocabulary), np.float32)
        rows = np.stack([np.frombuffer(result.vector, FLOATS) for result in results])
        return rows[0] if isinstance(texts, str) else rows

    def rerank(
        self,
        query: str,
        documents: Sequence[str] | Array,
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        truncate: bool = False,
        adapter: str | None = None,
        progress: bool = True,
    ) -> list[dict[str, Any]]:
        """Return each document's `index`, `relevance_score` and `receipt`, the best first."""
        version = self._current(adapter)
        documents = plain(documents)
        top_n = plain(top_n)
        if not isinstance(documents, list) or not all(
            isinstance(text, str) for text in (query, *documents)
        ):
            raise RequestError("rerank takes a text and a list of texts", param="documents")
        check_number("top_n", 1 if top_n is None else top_n, 1, 2**31 - 1, whole=True)
        pooling = Pooling(plain(query), instruction, truncate=truncate)
        choices = _pool(version.model, documents, pooling, progress)
        return [
            result | {"receipt": receipt_of(choices[result["index"]])}
            for result in ranking(choices, top_n)
        ]

    def decide(
        self,
        state: Data,
        questions: Mapping[str, Mapping[str, Any]],
        *,
        images: Sequence[str | bytes] = (),
        adapter: str | None = None,
        receipt: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> dict[str, Any]:
        """Give probabilities for typed questions about a state, as POST /v1/systemone does."""
        version = self._current(adapter)
        model = version.model
        request = decision_request(state, questions, images)
        assert request.decision is not None
        earlier = None if receipt is None else Receipt.parse(plain(receipt))
        choices = _choices(
            model, replace(request, date=earlier.date if earlier else None), progress
        )
        return decision_result(request.decision, choices, earlier) | model.versions

    def classify(
        self,
        inputs: Texts | Sequence[Any],
        *,
        use_activation: bool = True,
        truncate: bool = False,
        adapter: str | None = None,
        progress: bool = True,
    ) -> Any:
        """Return the `label` and `probs` of a text or a conversation, or of each in a list.

        A classifier of tokens gives `tokens`, their `labels` and a row of `probs` for each.
        Without `use_activation`, `probs` are the logits.
        """
        version = self._current(adapter)
        model = version.model
        task: PoolingTask = "token_classify" if model.task == "token_classify" else "classify"
        pooling = Pooling(truncate=truncate, task=task, uses_activation=use_activation)
        request, is_batch = classifying_request(inputs, pooling)
        choices = _choices(model, request, progress)
        results = [classification(choice) | model.versions for choice in choices]
        return results if is_batch else results[0]

    def transcribe(
        self,
        audio: Audio,
        *,
        language: str | None = None,
        prompt: str = "",
        translate: bool = False,
        word_timestamps: bool = False,
        temperature: float = 0.0,
        seed: int | None = None,
        progress: bool = True,
    ) -> dict[str, Any]:
        """Return what is said in a recording, with the fields of OpenAI's `verbose_json`.

        `audio` is a path, the bytes of a file, or one channel of floats at 16 kHz.
        """
        version = self._current()
        if not (isinstance(prompt, str) and isinstance(language, str | None)):
            raise RequestError("prompt and language must be text")
        transcription = Transcription(
            audio_file(audio),
            translates=translate,
            languages=(language,) if language else (),
            needs_words=word_timestamps,
        )
        sampling = SamplingParams(temperature=plain(temperature), seed=plain(seed))
        request = GenerationRequest([prompt], sampling, transcription=transcription)
        if temperature:
            seeded = self._seeds.reserve(partial(Work, [request]))
            [request] = seeded().requests
        result = join_deltas(list(transcribe(version.model, request, progress=progress)))
        fields = as_verbose_json(result, with_words=word_timestamps)
        return fields | {"receipt": receipt_of(result)}

    def update_weights(self, weights: Weights, *, weight_version: str | None = None) -> str:
        """Switch to new weights, and return the `weight_version` that results then have.

        `weights` is a folder from `save_pretrained`, or tensors as `named_parameters` gives them.
        Calls that have started end on the old weights, and after an error those stay.
        """
        check_process(self._pid)
        return self._versions.update_weights(weights, weight_version)

    def load_adapter(self, name: str, weights: Weights, config: Any = None) -> str:
        """Load or replace the LoRA adapter that calls name as `adapter`; return its version.

        `weights` is PEFT's folder or a GGUF file. Or it is what `get_peft_model_state_dict` gives,
        and `config` is the `LoraConfig`.
        """
        check_process(self._pid)
        return self._versions.load_adapter(name, weights, config)

    def unload_adapter(self, name: str) -> None:
        check_process(self._pid)
        self._versions.unload_adapter(name)

    def shutdown(self) -> None:
        """Give back the model's memory and threads."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _current(self, adapter: str | None = None) -> Version:
        """Return the model for a call that is starting, which keeps it to its end."""
        check_process(self._pid)
        return self._versions.current(adapter)

    def _run(self, read: Callable[[], Work], adapter: str | None, **delivery: Any) -> Any:
        version = self._current(adapter)
        seeded = self._seeds.reserve(read)
        return Call(self, version, seeded(), **delivery).run()

    async def _async_run(
        self, read: Callable[[], Work], adapter: str | None, **delivery: Any
    ) -> Any:
        version = self._current(adapter)
        seeded = self._seeds.reserve(read)
        work = await asyncio.to_thread(seeded)
        return await Call(self, version, work, **delivery).async_run()


def _pool(model: LocalModel, inputs: Any, pooling: Pooling, progress: bool) -> list[Delta]:
    """Return the delta with each input's vector."""
    return _choices(model, pooling_request(inputs, pooling), progress)


def _choices(model: LocalModel, request: GenerationRequest, progress: bool) -> list[Delta]:
    """Run a request whose choices have one delta each."""
    results = [Delta()] * request.choices
    with (
        progress_bar(request.choices, is_shown=progress) as bar,
        closing(Batch(model, [request]).updates()) as updates,
    ):
        for _, result in updates:
            results[result.index] = result
            bar.update()
    return results


def _close_unless_forked(close: Callable[[], None], owner_pid: int) -> None:
    # A forked child shares the parent's helper processes and files, and has none of its threads.
    if os.getpid() == owner_pid:
        close()
