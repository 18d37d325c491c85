"""The Python API: a model in this process, with no server."""

from __future__ import annotations

import os
import random
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import accumulate
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from backends.chat.messages.normalising import check_messages
from backends.contract.checks import check_number
from backends.contract.errors import RequestError, StartupError, naming_prompt
from backends.contract.output import Delta, join_deltas
from backends.contract.request import Chat, GenerationRequest, Pooling, Tools
from backends.contract.sampling import SamplingParams
from backends.contract.sender import IgnoredFields, Sender
from backends.contract.sglang import (
    DEFAULT_MAX_NEW_TOKENS,
    SglangArguments,
    sglang_prompts,
    sglang_result,
)
from backends.contract.speech import Transcription
from backends.contract.speech_formats import as_verbose_json
from backends.contract.vectors import FLOATS, ranking
from backends.offline.transcribing import Audio, audio_file, transcribe
from backends.runtime.options import LocalOptions

OnResult: TypeAlias = Callable[[int, dict[str, Any]], object]
_PROGRESS_AFTER_SECONDS = 2


class _NoIgnoring(IgnoredFields):
    """Refuses what a server would report in a header."""

    def add(self, name: str) -> None:
        raise RequestError(f"this model has no prompt for that {name}", param=name)


class Engine:
    """A model in this process.

    `options` are a backend's config keys. With `random_seed`, requests that have no seed of their
    own repeat from one run of a program to the next.
    """

    def __init__(
        self, model_path: str | os.PathLike[str], *, random_seed: int | None = None, **options: Any
    ) -> None:
        from backends.local.model import load_model

        unknown = options.keys() - {setting.name for setting in fields(LocalOptions)}
        if unknown:
            raise StartupError(f"Engine has no option {min(unknown)!r}")
        self._model = load_model(LocalOptions(os.fspath(model_path), **options))
        self._seeds = random.Random(random_seed)
        # `on_result` may start a batch of its own.
        self._one_batch = threading.RLock()
        self._close = weakref.finalize(self, self._model.close)

    @property
    def fingerprint(self) -> str | None:
        return self._model.info.fingerprint

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        return_logprob: bool | Sequence[bool] = False,
        logprob_start_len: int | Sequence[int] | None = None,
        top_logprobs_num: int | Sequence[int] | None = None,
        token_ids_logprob: Sequence[int] | Sequence[Sequence[int] | None] | None = None,
        *,
        text: str | Sequence[str] | None = None,
        progress: bool = True,
        on_result: OnResult | None = None,
    ) -> Any:
        """Complete prompts, as POST /generate does.

        One prompt gives one result, and several give a list in their order. `on_result` is called
        with each result's place in that list and the result, as it finishes.
        """
        prompts, batched = sglang_prompts(text if prompt is None else prompt, input_ids)
        arguments = SglangArguments(
            prompts,
            sampling_params,
            return_logprob,
            logprob_start_len,
            top_logprobs_num,
            token_ids_logprob,
        )
        return self._run(arguments.requests(DEFAULT_MAX_NEW_TOKENS), batched, progress, on_result)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        thinking_budget: int | None = None,
        progress: bool = True,
        on_result: OnResult | None = None,
        **logprob_arguments: Any,
    ) -> Any:
        """Answer one conversation or a list of them. Otherwise like `generate`."""
        batched = bool(messages) and isinstance(messages[0], list | tuple)
        conversations = messages if batched else [messages]
        for index, conversation in enumerate(conversations):
            with naming_prompt(index, len(conversations)):
                check_messages(conversation)
        check_number("thinking_budget", thinking_budget or 0, 0, 2**31 - 1, whole=True)
        chosen = Tools.chosen(tools or [], tool_choice, parallel_tool_calls)
        chats = [
            Chat(
                conversation,
                chat_template_kwargs or {},
                tools=chosen,
                thinking_budget=thinking_budget,
            )
            for conversation in conversations
        ]
        arguments = SglangArguments(chats, sampling_params, **logprob_arguments)
        return self._run(arguments.requests(None), batched, progress, on_result)

    def embed(
        self,
        texts: str | Sequence[str] | Sequence[Sequence[int]],
        *,
        dimensions: int | None = None,
        input_type: str | None = None,
        truncate: bool = False,
        progress: bool = True,
    ) -> NDArray[np.float32]:
        """Return one vector for one text, or else a row for each text or list of token ids."""
        pooling = Pooling(input_type=input_type, dimensions=dimensions, truncate=truncate)
        results = self._pool([texts] if isinstance(texts, str) else texts, pooling, progress)
        rows = np.stack([np.frombuffer(result.vector, FLOATS) for result in results])
        return rows[0] if isinstance(texts, str) else rows

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        truncate: bool = False,
        progress: bool = True,
    ) -> list[dict[str, Any]]:
        """Return each document's `index` and `relevance_score`, the best first."""
        if isinstance(documents, str) or not all(
            isinstance(text, str) for text in (query, *documents)
        ):
            raise RequestError("rerank takes a text and a list of texts", param="documents")
        check_number("top_n", 1 if top_n is None else top_n, 1, 2**31 - 1, whole=True)
        pooling = Pooling(query, instruction, truncate=truncate)
        return ranking(self._pool(documents, pooling, progress), top_n)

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
        if not (isinstance(prompt, str) and isinstance(language, str | None)):
            raise RequestError("prompt and language must be text")
        transcription = Transcription(
            audio_file(audio),
            translates=translate,
            languages=(language,) if language else (),
            needs_words=word_timestamps,
        )
        sampling = SamplingParams(temperature=temperature, seed=seed)
        request = GenerationRequest([prompt], sampling, transcription=transcription)
        if temperature:
            request = self._seeded(request)
        result = join_deltas(list(transcribe(self._model, request, progress=progress)))
        return as_verbose_json(result, with_words=word_timestamps)

    def shutdown(self) -> None:
        """Give back the model's memory and threads."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _run(
        self,
        requests: list[GenerationRequest],
        batched: bool,
        progress: bool,
        on_result: OnResult | None,
    ) -> Any:
        """Generate, and return the results in SGLang's shape: a flat list, or the only one."""
        *first_places, total = accumulate((request.choices for request in requests), initial=0)
        results: list[Any] = [None] * total
        with_text = self._model.tokenizer is not None

        def on_choice(number: int, choice: Delta) -> None:
            place = first_places[number] + choice.index
            results[place] = sglang_result(requests[number], choice, with_text=with_text)
            if on_result:
                on_result(place, results[place])

        self._finish(requests, progress, on_choice)
        return results if batched or total > 1 else results[0]

    def _pool(self, inputs: Sequence[Any], pooling: Pooling, progress: bool) -> list[Delta]:
        prompts = list(inputs)
        if not prompts or not all(isinstance(prompt, str | list | tuple) for prompt in prompts):
            raise RequestError("give at least one text, or list of token ids", param="input")
        request = GenerationRequest(prompts, pooling=pooling, sender=Sender(ignored=_NoIgnoring()))
        return self._finish([request], progress)[0]

    def _finish(
        self,
        requests: list[GenerationRequest],
        progress: bool,
        on_choice: Callable[[int, Delta], object] | None = None,
    ) -> list[list[Delta]]:
        """Run requests to their end, with a progress bar, and return each one's choices."""
        from backends.offline.batch import run_batch

        total = sum(request.choices for request in requests)
        hidden = not progress or total == 1
        with (
            self._one_batch,
            tqdm(total=total, delay=_PROGRESS_AFTER_SECONDS, disable=hidden) as bar,
        ):

            def on_finished(number: int, choice: Delta) -> None:
                bar.update()
                if on_choice:
                    on_choice(number, choice)

            seeded = [self._seeded(request) for request in requests]
            return run_batch(self._model, seeded, on_finished)

    def _seeded(self, request: GenerationRequest) -> GenerationRequest:
        if request.sampling.seed is not None:
            return request
        sampling = replace(request.sampling, seed=self._seeds.getrandbits(63))
        return replace(request, sampling=sampling)
