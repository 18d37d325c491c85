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
        self._model, self._sampling, self._thinking = model, sampling, thinking
        self.messages: list[Message] = []

    def reply(self, text: str) -> Generator[Delta]:
        """Closing it stops the model. The turn is kept if the reply has any text by then."""
        asked: Message = {"role": "user", "content": text}
        pieces = []
        chat = Chat([*self.messages, asked], thinking=self._thinking)
        events: queue.SimpleQueue[Delta | RequestError] = queue.SimpleQueue()
        request = GenerationRequest([chat], self._sampling, clamps_max_tokens=True)
        sequences = self._model.builder.sequences(request, events.put)
        try:
            if self._model.disk:
                self._model.disk.restore(sequences)
            self._model.submit(sequences)
            while isinstance(event := events.get(), Delta):
                pieces.append(event.text)
                yield event
                if event.finish_reason:
                    return
            raise event
        finally:
            self._model.engine.abort(sequences)
            if answer := "".join(pieces):
                self.messages += [asked, {"role": "assistant", "content": answer}]
