"""The final message of a request with `continue_final_message`."""

from __future__ import annotations

from dataclasses import dataclass

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.messages.normalising import REASONING_KEY, TemplateMessage, join_content
from backends.chat.messages.parts import refusal
from backends.chat.templates.reasoning import has_opened
from backends.chat.templates.traits import Traits
from backends.contract.errors import RequestError
from backends.contract.request import Chat


@dataclass(frozen=True)
class PartialReply:
    """The start of a reply, which the model is to continue."""

    # Templates close or drop reasoning, so if there is any, we write the message ourselves.
    reasoning: str | None
    answer: str

    @property
    def is_reasoning(self) -> bool:
        return self.reasoning is not None and not self.answer

    def write_after(self, prompt: str, reasoning_format: ReasoningFormat) -> str:
        """Append the reasoning and the answer to a prompt that opens the assistant's turn."""
        reasoning = self.reasoning or ""
        if has_opened(prompt, reasoning_format):
            prompt += reasoning.lstrip()
        else:
            prompt += reasoning_format.open + reasoning
        if self.is_reasoning:
            return prompt
        prompt += reasoning_format.ending()
        if reasoning_format.answer_opens:
            prompt += reasoning_format.answer_opens[0]
        return prompt + self.answer


def partial_reply(chat: Chat, message: TemplateMessage, traits: Traits) -> PartialReply:
    """Read a chat's final message, or refuse to continue it.

    For a model that does not reason, the message's reasoning moves into its content.
    """
    if chat.add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt exclude each other",
            param="continue_final_message",
        )
    if REASONING_KEY in message and not traits.reasoning_format:
        message["content"] = join_content(message.pop(REASONING_KEY), message["content"])
    reply = _split(message, traits.reasoning_format)
    marker = traits.tool_format_in_use.marker
    has_marker = bool(chat.tools and marker and marker in reply.answer)
    if "tool_calls" in message or has_marker:
        raise refusal("a message with tool calls cannot be continued; add their results instead")
    return reply


def _split(message: TemplateMessage, reasoning_format: ReasoningFormat | None) -> PartialReply:
    content = message["content"]
    reasoning = message.get(REASONING_KEY)
    if not isinstance(content, str):
        return PartialReply(reasoning, content[-1].get("text", ""))
    if reasoning_format is None:
        return PartialReply(reasoning, content)
    if reasoning:
        return PartialReply(reasoning_format.padding + reasoning, content)
    if message["role"] == "assistant":
        # The client may have written the tags itself.
        if reasoning_format.open in content and reasoning_format.close in content:
            _, _, answer = content.partition(reasoning_format.close)
            return PartialReply(None, answer.lstrip())
        if content.lstrip().startswith(reasoning_format.open):
            return PartialReply(content.lstrip().removeprefix(reasoning_format.open), "")
    return PartialReply(None, content)
