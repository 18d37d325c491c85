"""Turns the arguments of `Engine`'s methods into requests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backends.chat.messages.normalising import check_messages
from backends.contract.checks import check_number
from backends.contract.errors import RequestError, naming_prompt
from backends.contract.receipt import Receipt, parse_receipts
from backends.contract.request import Chat, GenerationRequest, Pooling, Tools, as_on_receipts
from backends.contract.sender import IgnoredFields, Sender
from backends.contract.sglang import DEFAULT_MAX_NEW_TOKENS, SglangArguments, sglang_prompts
from backends.offline.arrays import plain

_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Work:
    """The requests of one call."""

    requests: list[GenerationRequest]
    # Whether the prompts came as a list, so that even one result is returned in a list.
    is_batch: bool = True
    # For each result, that of the earlier one which it must repeat.
    receipts: Sequence[Receipt] = ()


def completion_work(text: Any, input_ids: Any, receipt: Any, **sglang_arguments: Any) -> Work:
    prompts, is_batch = sglang_prompts(plain(text), plain(input_ids), may_be_empty=True)
    arguments = SglangArguments(prompts, **plain(sglang_arguments))
    return _work(arguments.requests(DEFAULT_MAX_NEW_TOKENS), is_batch, receipt)


def chat_work(
    messages: Any,
    template_kwargs: Mapping[str, Any] | None,
    tools: Any,
    tool_choice: Any,
    parallel_tool_calls: bool,
    thinking_budget: Any,
    receipt: Any,
    **sglang_arguments: Any,
) -> Work:
    messages = plain(messages)
    is_batch = isinstance(messages, list) and (not messages or isinstance(messages[0], list))
    conversations = messages if is_batch else [messages]
    for index, conversation in enumerate(conversations):
        with naming_prompt(index, len(conversations)):
            check_messages(conversation)
    budget = plain(thinking_budget)
    check_number("thinking_budget", budget or 0, 0, _LARGEST, whole=True)
    chosen = Tools.chosen(plain(tools) or [], tool_choice, parallel_tool_calls)
    chats = [
        Chat(conversation, template_kwargs or {}, tools=chosen, thinking_budget=budget)
        for conversation in conversations
    ]
    arguments = SglangArguments(chats, **plain(sglang_arguments))
    return _work(arguments.requests(None), is_batch, receipt)


def _work(requests: list[GenerationRequest], is_batch: bool, receipt: Any) -> Work:
    if receipt is None:
        return Work(requests, is_batch)
    receipts = parse_receipts(plain(receipt))
    results = sum(request.choices for request in requests)
    if len(receipts) != results:
        raise RequestError(f"give a receipt for each of the {results} results", param="receipt")
    return Work(as_on_receipts(requests, receipts), is_batch, receipts)


class _NoIgnoring(IgnoredFields):
    """Refuses what a server would report in a header."""

    def add(self, name: str) -> None:
        raise RequestError(f"this model has no prompt for that {name}", param=name)


def pooling_request(inputs: Any, pooling: Pooling) -> GenerationRequest:
    """Return the request for a plain list of texts, or of lists of token ids."""
    if not isinstance(inputs, list):
        raise RequestError("give a list of texts, or of lists of token ids", param="input")
    for index, prompt in enumerate(inputs):
        if not isinstance(prompt, str | list):
            with naming_prompt(index, len(inputs)):
                raise RequestError("an input must be text, or a list of token ids", param="input")
    return GenerationRequest(inputs, pooling=pooling, sender=Sender(ignored=_NoIgnoring()))
