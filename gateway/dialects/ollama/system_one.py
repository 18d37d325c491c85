"""POST /v1/systemone"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.questions import Decision, parse_questions
from backends.contract.receipt import check_date
from backends.contract.request import GenerationRequest
from backends.contract.vectors import answers
from gateway.dialects.ollama.keep_alive import keep_seconds
from gateway.dialects.ollama.letter_case import GoBody
from gateway.dialects.openai.messages import ATTACHMENTS, Message
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.vectors import VectorsEncoder
from gateway.http.attachments import AttachmentField
from gateway.http.documents import Json
from gateway.http.fields import Counted
from gateway.serving.job import Job
from gateway.serving.progress import Progress

_QUESTIONS = (
    "From names to questions, each with a `type`, `instructions` and `criteria`. Those are the "
    "options of a `choice` with their descriptions, the levels of a `score` from the lowest, or "
    "what `true` and `false` mean in a `noul`."
)


class SystemOneBody(GoBody):
    refused_unless = {"assets": ({},), "stream": (False,)}
    counted = {"messages": Counted(limit="messages", noun="messages")}
    attachments = (AttachmentField("images"), *ATTACHMENTS)

    model: str | None = None
    state: str | dict[str, Any] | list[Any] | None = Field(
        None, description="What the questions are about: text or JSON."
    )
    images: list[str] = []
    messages: list[Message] | None = Field(
        None, min_length=1, description="A conversation in OpenAI's shape, instead of `state`."
    )
    questions: dict[str, dict[str, Any]] = Field(description=_QUESTIONS)
    keep_alive: float | str | None = None
    cache_salt: str = ""
    date: str | None = Field(None, description="From a router: the time that the template sees.")


def parse_system_one(body: SystemOneBody, context: ParseContext) -> ParsedRequest:
    if (body.state is None) == (body.messages is None):
        raise RequestError("give either state or messages", param="state")
    if body.messages and body.images:
        raise RequestError("images go with state; put them into the messages", param="images")
    decision = Decision(parse_questions(body.questions), body.state, body.images)
    messages = [message.to_message() for message in body.messages or ()]
    check_date(body.date, "date")
    request = GenerationRequest.deciding(decision, messages)
    request = replace(request, cache_salt=body.cache_salt, date=body.date)
    job = Job(body.model, [request], keep_seconds(body.keep_alive))
    return ParsedRequest(job, SystemOneEncoder(decision, context.progress))


class SystemOneEncoder(VectorsEncoder):
    def __init__(self, decision: Decision, progress: Progress) -> None:
        super().__init__(progress)
        self._decision = decision

    def whole(self, choices: list[Delta]) -> Json:
        names = [question.name for question in self._decision.questions]
        return {
            "model": self.progress.model,
            "answers": dict(zip(names, answers(self._decision, choices), strict=True)),
            "usage": {"input_tokens": self.progress.totals().prompt_tokens, "output_tokens": 0},
            **self.extra_fields(choices),
        }
