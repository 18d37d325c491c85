"""The bodies of POST /api/chat and POST /api/generate."""

from __future__ import annotations

from typing import Any, Literal

from backends.contract.errors import RequestError
from backends.contract.request import Chat, Constraint, GenerationRequest, Prompt, Tools
from backends.weights.modelfile import RUNNER_PARAMETERS
from gateway.config.schema import Limits
from gateway.dialects.conversation import THINK_IF_ABLE, one_choice
from gateway.dialects.limits import check_top_logprobs
from gateway.dialects.ollama.encoders import OllamaChatEncoder, OllamaGenerateEncoder
from gateway.dialects.ollama.keep_alive import keep_seconds
from gateway.dialects.ollama.letter_case import GoBody
from gateway.dialects.ollama.messages import OllamaMessage, messages_of
from gateway.dialects.openai.tools import Function
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.sampling import SamplingFields
from gateway.http.attachments import AttachmentField
from gateway.http.fields import Counted, Integer, WireModel, check_counts
from gateway.serving.job import Job


class RunnerOptions(WireModel):
    reported_unless = dict.fromkeys(RUNNER_PARAMETERS, ())


class OllamaOptions(SamplingFields):
    reported_unless = {**RunnerOptions.reported_unless, "mirostat_tau": (), "mirostat_eta": ()}

    num_predict: Integer = -1


class OllamaTool(WireModel):
    type: Literal["function"] = "function"
    function: Function


class OllamaBody(GoBody):
    refused_unless = {"template": ("",), "_debug_render_only": (False,)}
    # A full context ends the reply; nothing is shifted out of it.
    reported_unless = {"shift": (False,)}

    model: str | None = None
    stream: bool = True
    options: OllamaOptions = OllamaOptions()
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    truncate: bool | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: Integer = 0

    def chat(self, given: list[OllamaMessage], tools: Tools | None = None) -> Chat:
        messages = messages_of(given)
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Chat(
            messages,
            THINK_IF_ABLE if self.think is True else {},
            add_generation_prompt=not continues,
            continue_final_message=continues,
            tools=tools,
            thinking=False if self.think is False else None,
            reasoning_effort=self.think if isinstance(self.think, str) else None,
            truncate=self.truncate,
        )

    def job(self, prompt: Prompt | None, limits: Limits, suffix: str = "") -> Job:
        """Return the job for a prompt. Without one, it only loads or unloads the model."""
        requests = [] if prompt is None else [self._request(prompt, limits, suffix)]
        return Job(self.model, requests, keep_seconds(self.keep_alive))

    def _request(self, prompt: Prompt, limits: Limits, suffix: str) -> GenerationRequest:
        check_top_logprobs("top_logprobs", self.top_logprobs, limits)
        # The body's own `counted` does not reach into `options`.
        check_counts(OllamaOptions, dict(self.options), limits)
        schema = {"type": "object"} if self.format == "json" else self.format
        max_tokens = self.options.num_predict if self.options.num_predict > 0 else None
        wants_logprobs = self.logprobs or self.top_logprobs > 0
        return one_choice(
            prompt,
            self.options.sampling(max_tokens),
            limits,
            constraint=Constraint("json", schema, "format") if schema else None,
            logprobs=self.top_logprobs if wants_logprobs else None,
            suffix=suffix,
        )


class OllamaChatBody(OllamaBody):
    counted = {
        "messages": Counted(limit="messages", noun="messages"),
        "tools": Counted(limit="tools", noun="tools"),
    }
    attachments = (AttachmentField("messages.images"),)

    messages: list[OllamaMessage] = []
    tools: list[OllamaTool] = []


class OllamaGenerateBody(OllamaBody):
    refused_unless = {**OllamaBody.refused_unless, "context": ([],)}
    attachments = (AttachmentField("images"),)

    prompt: str = ""
    system: str = ""
    suffix: str = ""
    images: list[str] = []
    raw: bool = False


def parse_chat(body: OllamaChatBody, context: ParseContext) -> ParsedRequest:
    chat = None
    if body.messages:
        tools = Tools.chosen([tool.function.definition() for tool in body.tools])
        chat = body.chat(body.messages, tools)
    job = body.job(chat, context.limits)
    return ParsedRequest(job, OllamaChatEncoder(context.progress), body.stream)


def parse_generate(body: OllamaGenerateBody, context: ParseContext) -> ParsedRequest:
    job = body.job(_prompt_of(body, context), context.limits, body.suffix)
    return ParsedRequest(job, OllamaGenerateEncoder(context.progress), body.stream)


def _prompt_of(body: OllamaGenerateBody, context: ParseContext) -> Prompt | None:
    """Return a chat of one turn, or raw text, or None if there is nothing to answer."""
    if not (body.prompt or body.suffix or body.images):
        return None
    if not (body.raw or body.suffix):
        turns = [OllamaMessage(role="system", content=body.system)] if body.system else []
        turns.append(OllamaMessage(role="user", content=body.prompt, images=body.images))
        return body.chat(turns)
    for name in ("system", "images", "truncate"):
        if getattr(body, name):
            raise RequestError(f"{name} cannot be combined with raw or suffix", param=name)
    if body.think:
        context.ignored.add("think")
    return body.prompt
