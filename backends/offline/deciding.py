"""The arguments and the results of `Engine.decide` and `Engine.classify`."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from backends.chat.messages.normalising import check_messages
from backends.contract.errors import RequestError, naming_prompt
from backends.contract.output import Delta, receipt_of
from backends.contract.questions import Decision, parse_questions
from backends.contract.receipt import Receipt, conflict, joined
from backends.contract.request import Chat, GenerationRequest, Pooling, Prompt
from backends.contract.vectors import answers, label_fields, values_of
from backends.offline.arrays import plain


def decision_request(state: Any, questions: Any, images: Any) -> GenerationRequest:
    state = plain(state)
    images = plain(images)
    if not isinstance(state, str | dict | list):
        raise RequestError("state must be text, a mapping or a list", param="state")
    if not isinstance(images, list) or not all(isinstance(each, str | bytes) for each in images):
        raise RequestError("images must list URLs, base64 texts or files' bytes", param="images")
    sources = [
        each if isinstance(each, str) else base64.b64encode(each).decode() for each in images
    ]
    return GenerationRequest.deciding(Decision(parse_questions(plain(questions)), state, sources))


def decision_result(
    decision: Decision, choices: Sequence[Delta], earlier: Receipt | None
) -> dict[str, Any]:
    """Return the answers, unless they are not those on an `earlier` receipt."""
    receipt = joined([choice.receipt for choice in choices if choice.receipt])
    if earlier and (causes := earlier.differences(receipt)):
        raise conflict(causes)
    names = [question.name for question in decision.questions]
    tokens = sum(choice.usage.prompt_tokens for choice in choices if choice.usage)
    return {
        "answers": dict(zip(names, answers(decision, choices), strict=True)),
        "usage": {"input_tokens": tokens, "output_tokens": 0},
        "receipt": receipt.as_json(),
    }


def classifying_request(inputs: Any, pooling: Pooling) -> tuple[GenerationRequest, bool]:
    """Return the request for one input or for a list, and whether it is a list."""
    inputs = plain(inputs)
    is_batch = isinstance(inputs, list) and not _is_conversation(inputs)
    listed = inputs if is_batch else [inputs]
    prompts = []
    for index, given in enumerate(listed):
        with naming_prompt(index, len(listed)):
            prompts.append(_prompt(given))
    return GenerationRequest(prompts, pooling=pooling), is_batch


def classification(choice: Delta) -> dict[str, Any]:
    result = label_fields(choice)
    result |= {"probs": values_of(choice).tolist(), "receipt": receipt_of(choice)}
    if choice.finish_reason == "length":
        result["truncated"] = True
    return result


def _is_conversation(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], Mapping)


def _prompt(given: Any) -> Prompt:
    if _is_conversation(given):
        check_messages(given)
        return Chat(given, add_generation_prompt=False)
    if not isinstance(given, str | list):
        message = "an input must be text, a list of token ids or a list of messages"
        raise RequestError(message, param="input")
    return given
