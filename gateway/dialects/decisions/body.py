"""The body of POST /v1/decisions. Its input has the items of the Responses API, and JSON."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from backends.contract.errors import RequestError
from backends.contract.messages import ContentPart
from backends.contract.questions import (
    MOST_OPTIONS,
    MOST_QUESTIONS,
    TRUTH_VALUES,
    Decision,
    Question,
    as_text,
)
from backends.contract.request import GenerationRequest
from gateway.dialects.conversation import text_part
from gateway.dialects.parsing import ParseContext
from gateway.dialects.responses.items import (
    CallItem,
    ImagePart,
    MessageItem,
    Part,
    RefusalPart,
    ResultItem,
    TextPart,
    messages_of,
    with_type,
)
from gateway.http.attachments import AttachmentField
from gateway.http.fields import Counted, WireModel, unsupported

_PICTURES = {"input_image": ["image_url"]}


class JsonPart(Part):
    type: Literal["input_json"]
    data: dict[str, Any] | list[dict[str, Any]] = Field(description="Shown to the model as text.")

    @property
    def text(self) -> str:
        return as_text(self.data)

    def content_part(self) -> ContentPart:
        return text_part(self.text)


InputPart = Annotated[TextPart | RefusalPart | ImagePart | JsonPart, Field(discriminator="type")]
QuestionPart = Annotated[TextPart | ImagePart | JsonPart, Field(discriminator="type")]


class DecisionMessage(MessageItem):
    content: str | list[InputPart]  # type: ignore[assignment]


DecisionItem = Annotated[
    Annotated[DecisionMessage | CallItem | ResultItem, Field(discriminator="type")],
    BeforeValidator(with_type),
]


class QuestionFields(WireModel):
    name: str | None = Field(None, description="Repeated in the answer.")
    instructions: str | list[QuestionPart] = Field(description="What is asked.")

    def _text(self) -> str:
        if isinstance(self.instructions, str):
            return self.instructions
        texts = []
        for part in self.instructions:
            if isinstance(part, ImagePart):
                raise unsupported("questions", " with a picture of their own; put it into input")
            texts.append(part.text)
        return "\n".join(texts)


class Predicate(QuestionFields):
    type: Literal["predicate"]

    def question(self) -> Question:
        if not (text := self._text()):
            raise RequestError("a predicate needs instructions", param="questions")
        return Question(self.name or "", "noul", text, dict.fromkeys(TRUTH_VALUES))


class ChoiceOption(WireModel):
    value: str | bool = Field(description="Shown to the model, and given in the answer.")
    description: str | None = Field(None, description="Tells the model what the value means.")


class ChoiceQuestion(QuestionFields):
    type: Literal["choice"]
    choices: list[ChoiceOption] = Field(
        min_length=2, max_length=MOST_OPTIONS, description="The options."
    )

    def question(self) -> Question:
        values = [choice.value for choice in self.choices]
        if len(set(values)) < len(values):
            raise RequestError("a question has the same choice twice", param="questions")
        names = [value if isinstance(value, str) else json.dumps(value) for value in values]
        if len(set(names)) < len(names):
            # Quotes tell "true" from true.
            names = [json.dumps(value, ensure_ascii=False) for value in values]
        descriptions = (choice.description for choice in self.choices)
        options = dict(zip(names, descriptions, strict=True))
        return Question(self.name or "", "choice", self._text(), options)


class Level(WireModel):
    label: str = Field(description="Shown to the model, and given in the answer.")
    description: str | None = Field(None, description="Tells the model what the level means.")

    @property
    def text(self) -> str:
        return f"{self.label}: {self.description}" if self.description else self.label


class ScoreQuestion(QuestionFields):
    type: Literal["score"]
    levels: list[Level] = Field(
        min_length=2, max_length=MOST_OPTIONS, description="From the lowest to the highest."
    )

    def question(self) -> Question:
        options = {str(number): level.text for number, level in enumerate(self.levels)}
        return Question(self.name or "", "score", self._text(), options)


AnyQuestion = Annotated[Predicate | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]


class DecisionsBody(WireModel):
    refused_unless = {"stream": (False,)}
    reported_unless = {"prompt_cache_options": ({},)}
    counted = {"input": Counted(limit="messages", noun="input items")}
    attachments = (
        AttachmentField("input.content", _PICTURES),
        AttachmentField("input.output", _PICTURES),
    )

    model: str | None = None
    input: str | list[DecisionItem] = Field(
        description="What the questions are about: text, or messages and tool calls."
    )
    questions: list[AnyQuestion] = Field(
        min_length=1, max_length=MOST_QUESTIONS, description="Each is answered on its own."
    )
    cache_salt: str = ""
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def to_request(self, context: ParseContext) -> GenerationRequest:
        questions = [each.question() for each in self.questions]
        if isinstance(self.input, str):
            request = GenerationRequest.deciding(Decision(questions, self.input))
            return replace(request, cache_salt=self.cache_salt)
        messages = messages_of(self.input, context)
        if not messages:
            raise RequestError("input must have at least one item", param="input")
        first, *others = messages
        content = first.get("content")
        is_plain_text = not others and first["role"] == "user" and isinstance(content, str)
        decision = Decision(questions, content if is_plain_text else None)
        return replace(GenerationRequest.deciding(decision, messages), cache_salt=self.cache_salt)
