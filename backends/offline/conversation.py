"""A chat with a model, one streamed reply at a time."""

from __future__ import annotations

import queue
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from backends.contract.errors import RequestError
from backends.contract.messages import Message
from backends.contract.output import Delta
from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.offline.creating import sampling_of
from backends.weights.modelfile import Modelfile

if TYPE_CHECKING:
    from backends.local.model import LocalModel

# Streams the reply to a chat. Closing the stream stops the model.
Replier: TypeAlias = Callable[[Chat, SamplingParams], Generator[Delta]]


@dataclass
class Conversation:
    """The turns so far, and the settings that the user has chosen over the model's own."""

    replier: Replier
    # By Ollama's names.
    parameters: dict[str, Any]
    system_prompt: str | None = None
    thinking: bool | None = None
    messages: list[Message] = field(default_factory=list)

    def reply(self, text: str) -> Generator[Delta]:
        """Stream the reply to a user's message. The turn is kept if the reply gets any text."""
        asked: Message = {"role": "user", "content": text}
        messages = [*self.messages, asked]
        if self.system_prompt:
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        chat = Chat(messages, thinking=self.thinking)
        texts = []
        try:
            with closing(self.replier(chat, sampling_of(self.parameters))) as deltas:
                for delta in deltas:
                    texts.append(delta.text)
                    yield delta
        finally:
            answer = "".join(texts)
            if answer:
                self.messages += [asked, {"role": "assistant", "content": answer}]

    def as_modelfile(self, opening_messages: list[Message]) -> Modelfile:
        """Return the settings with which a model that opens so goes on from here."""
        return Modelfile(self.parameters, self.system_prompt, [*opening_messages, *self.messages])


def local_reply(model: LocalModel, chat: Chat, sampling: SamplingParams) -> Generator[Delta]:
    """Be the `Replier` for a model in this process."""
    events: queue.SimpleQueue[Delta | RequestError] = queue.SimpleQueue()
    request = GenerationRequest([chat], sampling, clamps_max_tokens=True)
    sequences = model.builder.sequences(request, events.put)
    try:
        if model.disk:
            model.disk.restore(sequences)
        model.submit(sequences)
        while True:
            event = events.get()
            if isinstance(event, RequestError):
                raise event
            yield event
            if event.finish_reason:
                return
    finally:
        model.engine.abort(sequences)
