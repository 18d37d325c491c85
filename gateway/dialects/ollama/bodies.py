"""The bodies of POST /api/chat and POST /api/generate."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import Any, Literal

from backends.contract.errors import RequestError
from backends.contract.request import Chat, Constraint, GenerationRequest, Prompt, Tools
from gateway.config.schema import Limits
from gateway.dialects.conversation import THINK_IF_ABLE, objects_under, one_choice
from gateway.dialects.limits import check_top_logprobs
from gateway.dialects.ollama.letter_case import GoBody
from gateway.dialects.ollama.messages import OllamaMessage, messages_of
from gateway.dialects.openai.tools import Function
from gateway.dialects.sampling import SamplingFields
from gateway.http.fields import Integer, WireModel

_OF_THE_RUNNER = (
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"),
    *("use_mlock", "numa", "low_vram", "f16_kv", "draft_num_predict"),
)


class RunnerOptions(WireModel):
    hints = dict.fromkeys(_OF_THE_RUNNER, ())


class OllamaOptions(SamplingFields):
    hints = {**RunnerOptions.hints, "mirostat_tau": (), "mirostat_eta": ()}

    num_predict: Integer = -1


class OllamaTool(WireModel):
    type: Literal["function"] = "function"
    function: Function


class OllamaBody(GoBody):
    refused = {"template": ("",), "_debug_render_only": (False,)}
    # A full context ends the reply; nothing is shifted out of it.
    hints = {"shift": (False,)}

    model: str | None = None
    stream: bool = True
    options: OllamaOptions = OllamaOptions()
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    truncate: bool | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: Integer = 0

    @abc.abstractmethod
    def to_requests(
        self, limits: Limits, note_ignored: Callable[[str], object]
    ) -> list[GenerationRequest]:
        """None, if the model is only to be loaded."""

    def _chat(self, given: list[OllamaMessage], tools: Tools | None = None) -> Chat:
        messages, effort = messages_of(given), self.think if isinstance(self.think, str) else None
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Chat(
            messages,
            THINK_IF_ABLE if self.think is True else {},
            add_generation_prompt=not continues,
            continue_final_message=continues,
            tools=tools,
            thinking=False if self.think is False else None,
            reasoning_effort=effort,
            truncate=self.truncate,
        )

    def _request(self, prompt: Prompt, limits: Limits, suffix: str = "") -> GenerationRequest:
        check_top_logprobs("top_logprobs", self.top_logprobs, limits)
        schema = {"type": "object"} if self.format == "json" else self.format
        most = self.options.num_predict
        return one_choice(
            prompt,
            self.options.sampling(most if most > 0 else None),
            limits,
            constraint=Constraint("json", schema, "format") if schema else None,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            suffix=suffix,
        )


def _images_in(node: dict[str, Any]) -> Iterator[str]:
    images = node.get("images")
    return (each for each in (images if isinstance(images, list) else ()) if isinstance(each, str))


class OllamaChatBody(OllamaBody):
    counted = {"messages": ("messages", "messages"), "tools": ("tools", "tools")}

    messages: list[OllamaMessage] = []
    tools: list[OllamaTool] = []

    @classmethod
    def media_in(cls, document: dict[str, Any]) -> Iterator[str]:
        for message in objects_under(document, "messages"):
            yield from _images_in(message)

    def to_requests(
        self, limits: Limits, note_ignored: Callable[[str], object]
    ) -> list[GenerationRequest]:
        if not self.messages:
            return []
        tools = [{"type": each.type, "function": each.function.plain()} for each in self.tools]
        return [self._request(self._chat(self.messages, Tools.chosen(tools)), limits)]


class OllamaGenerateBody(OllamaBody):
    refused = {**OllamaBody.refused, "context": ([],)}

    prompt: str = ""
    system: str = ""
    suffix: str = ""
    images: list[str] = []
    raw: bool = False

    @classmethod
    def media_in(cls, document: dict[str, Any]) -> Iterator[str]:
        return _images_in(document)

    def to_requests(
        self, limits: Limits, note_ignored: Callable[[str], object]
    ) -> list[GenerationRequest]:
        if not (self.prompt or self.suffix or self.images):
            return []
        if not (self.raw or self.suffix):
            turns = [OllamaMessage(role="system", content=self.system)] if self.system else []
            turns += [OllamaMessage(role="user", content=self.prompt, images=self.images)]
            return [self._request(self._chat(turns), limits)]
        for name in ("system", "images", "truncate"):
            if getattr(self, name):
                raise RequestError(f"{name} cannot be combined with raw or suffix", param=name)
        if self.think:
            note_ignored("think")
        return [self._request(self.prompt, limits, self.suffix)]
