"""A chat with a model in this process, one streamed reply at a time."""

from __future__ import annotations

import queue
from collections.abc import Generator

from backends.contract.errors import RequestError, WrongTaskError
from backends.contract.messages import Message
from backends.contract.output import Delta
from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.local.model import LocalModel


class Conversation:
    def __init__(self, model: LocalModel, sampling: SamplingParams, thinking: bool | None) -> None:
        if model.task != "generate":
            raise WrongTaskError("generate")
        self._model = model
        self._sampling = sampling
        self._thinking = thinking
        self.messages: list[Message] = []

    def reply(self, text: str) -> Generator[Delta]:
        """Stream the reply to a user's message. Closing the stream stops the model.

        The turn is kept if the reply has any text by then.
        """
        asked: Message = {"role": "user", "content": text}
        texts = []
        chat = Chat([*self.messages, asked], thinking=self._thinking)
        events: queue.SimpleQueue[Delta | RequestError] = queue.SimpleQueue()
        request = GenerationRequest([chat], self._sampling, clamps_max_tokens=True)
        sequences = self._model.builder.sequences(request, events.put)
        try:
            if self._model.disk:
                self._model.disk.restore(sequences)
            self._model.submit(sequences)
            while True:
                event = events.get()
                if isinstance(event, RequestError):
                    raise event
                texts.append(event.text)
                yield event
                if event.finish_reason:
                    return
        finally:
            self._model.engine.abort(sequences)
            answer = "".join(texts)
            if answer:
                self.messages += [asked, {"role": "assistant", "content": answer}]
