"""Turns a chat request into a prompt, with the model's own chat template."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import Any, cast

from backends.chat.messages.normalising import (
    KNOWN_KEYS,
    REASONING_KEY,
    TemplateMessage,
    normalise_message,
)
from backends.chat.messages.parts import KIND_OF_PART, refusal
from backends.chat.parsing.shape import ReasoningState, ReplyShape
from backends.chat.templates.clock import NOW, reads_clock
from backends.chat.templates.continuation import PartialReply, partial_reply
from backends.chat.templates.instructions import INSTRUCTION_ROLES
from backends.chat.templates.reasoning import reasoning_state, switched_off, wanted_switch
from backends.chat.templates.renderer import Renderer
from backends.chat.templates.rewriting import RESULT_TAGS
from backends.chat.templates.traits import SWITCHES, Traits
from backends.contract.checks import check_token_ids
from backends.contract.errors import RequestError, one_line
from backends.contract.messages import Message
from backends.contract.request import Chat
from backends.text.control_tokens import ControlTokenGuard
from backends.text.tokenizer import Tokenizer

# Searching a template's source for each of very many keys would cost more than it tells.
_MAX_UNKNOWN_KEYS = 64


@dataclass(frozen=True)
class Rendered:
    """A prompt, and the shape of the reply that follows it."""

    # It still carries the guard's marks.
    text: str
    shape: ReplyShape


class ChatTemplate:
    """A model's chat template, and the one for tools if it has a second.

    `defaults` are the server's variables for the template. A vision model has `part_types`: what
    its template calls an image and a video. `opening_messages` follow each chat's system prompt.
    `markers` are written for those parts where a template cannot, as Ollama's cannot.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        defaults: Mapping[str, Any],
        part_types: Mapping[str, str] | None = None,
        system_prompt: str = "",
        opening_messages: Sequence[Message] = (),
        markers: Mapping[str, str] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._pretrained = tokenizer.pretrained
        self._defaults = defaults
        self._part_types = part_types or {}
        self._markers = markers
        self._system_prompt = system_prompt
        self._opening_messages = opening_messages
        self._for_chat = self._load("default")
        self._for_tools = self._for_chat
        second = self._load("tool_use")
        # The generic rendering gives a template no tools, which one made for tools may need.
        if second and (second.traits.tool_format or second.traits.works_without_tools):
            self._for_tools = second
        self.guard = ControlTokenGuard(tokenizer, self._tag_ids())
        # These would reach transformers' own arguments, among them the template itself.
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations", NOW}

    @property
    def formats(self) -> dict[str, str | None]:
        """The names of the model's formats for tool calls and for reasoning."""
        if self._for_tools is None:
            return {}
        traits = self._for_tools.traits
        return {
            "tool_format": traits.tool_format.name if traits.tool_format else "generic",
            "thought_format": traits.reasoning_format.name if traits.reasoning_format else None,
        }

    @property
    def source(self) -> str:
        """The text of the template for chats without tools, if there is one."""
        return str(self._for_chat.traits.source) if self._for_chat else ""

    @cached_property
    def reads_clock(self) -> bool:
        """Whether a prompt may depend on the time."""
        return any(reads_clock(traits.source) for traits in self._all_traits())

    @property
    def marker_ids(self) -> frozenset[int]:
        """The added tokens that those formats are written with."""
        texts = []
        for traits in self._all_traits():
            texts += traits.tool_format_in_use.texts
            if traits.reasoning_format:
                texts += traits.reasoning_format.texts
        return frozenset(self.tokenizer.added_within(texts))

    def render(self, chat: Chat, *, with_media: bool = False) -> Rendered:
        """Return a chat's prompt.

        Each image or video leaves one placeholder. A caller that expands those sets `with_media`.
        """
        renderer = self._renderer(chat)
        try:
            return self._render(chat, renderer, with_media)
        except RequestError:
            raise
        except Exception as error:
            cause = self.guard.restore(one_line(error))[:300]
            raise refusal(f"the model's chat template refused the messages: {cause}") from error

    def ignored(self, chat: Chat) -> Iterator[str]:
        """Yield the names of a chat's hints that this template has no use for."""
        traits = self._renderer(chat).traits
        if chat.reasoning_effort and chat.reasoning_effort not in traits.efforts:
            yield "reasoning_effort"
        understood = SWITCHES if traits.reasoning_format or traits.switches else ()
        for name in chat.template_kwargs:
            if name not in understood and name not in traits.source:
                yield f"chat_template_kwargs.{name}"
        unknown_keys = {key for message in chat.messages for key in message.keys() - KNOWN_KEYS}
        for key in sorted(unknown_keys)[:_MAX_UNKNOWN_KEYS]:
            if key not in traits.source:
                yield f"messages.{key}"
        if not traits.shows_names:
            # A user's name goes into the text instead.
            roles = {message["role"] for message in chat.messages if message.get("name")}
            if roles - {"user", "tool"}:
                yield "messages.name"

    def encode(
        self, prompt: str | Chat, most_tokens: int, *, add_special_tokens: bool
    ) -> list[int] | None:
        """Return a prompt's ids, or None if they are sure to be more than `most_tokens`."""
        text = prompt if isinstance(prompt, str) else self.render(prompt).text
        if self.tokenizer.surely_exceeds(self.guard.restore(text), most_tokens):
            return None
        if isinstance(prompt, str):
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return self.guard.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        check_token_ids(ids, self.tokenizer.size, "tokens")
        return self.tokenizer.decode(ids)

    def token_names(self, ids: Sequence[int]) -> list[str]:
        return list(map(self.tokenizer.fast.id_to_token, ids))

    def token_bytes(self, ids: Sequence[int]) -> list[bytes]:
        return list(map(self.tokenizer.token_bytes, ids))

    def prompt_text(self, chat: Chat) -> str:
        return self.guard.restore(self.render(chat).text)

    def describe(self) -> dict[str, Any]:
        """Return the tokenizer's class, its special tokens and the template's source."""
        names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
        values = {name: getattr(self._pretrained, name) for name in names}
        return {"tokenizer_class": type(self._pretrained).__name__, **values}

    def _load(self, name: str) -> Renderer | None:
        sources = self._pretrained.chat_template
        if not isinstance(sources, dict):
            sources = {"default": sources}
        source = sources.get(name)
        return Renderer(source, self.tokenizer, self._defaults, self._markers) if source else None

    def _all_traits(self) -> list[Traits]:
        return [renderer.traits for renderer in (self._for_chat, self._for_tools) if renderer]

    def _tag_ids(self) -> list[int]:
        """Return the added tokens that give a prompt its structure, special or not."""
        samples = [traits.sample for traits in self._all_traits()]
        tokens = {*self.tokenizer.added_within([*samples, *RESULT_TAGS]), *self.marker_ids}
        # Some vocabularies also have added tokens for words and for whitespace.
        return [token for token in tokens if self.tokenizer.added[token].content[0] in "<["]

    def _renderer(self, chat: Chat) -> Renderer:
        renderer = self._for_tools if chat.tools else self._for_chat
        if renderer is None:
            raise RequestError("this model has no chat template; use /v1/completions")
        return renderer

    def _render(self, chat: Chat, renderer: Renderer, with_media: bool) -> Rendered:
        traits = renderer.traits
        messages = self._messages(chat, traits, with_media)
        reply = PartialReply(reasoning=None, answer="")
        if chat.continue_final_message:
            reply = partial_reply(chat, messages[-1], traits)
        if reply.reasoning is None:
            text, state = self._render_whole(chat, renderer, messages, reply)
        else:
            text, state = self._render_with_reasoning(chat, renderer, messages[:-1], reply)
        tool_format = traits.tool_format_in_use if chat.tools else None
        shape = ReplyShape(state, traits.reasoning_format, tool_format, answer_so_far=reply.answer)
        return Rendered(text, shape)

    def _render_whole(
        self, chat: Chat, renderer: Renderer, messages: list[TemplateMessage], reply: PartialReply
    ) -> tuple[str, ReasoningState]:
        """Have the template write every message."""
        traits = renderer.traits
        switch = wanted_switch(chat, self._defaults)
        variables = self._variables(chat, traits, switch)
        variables["add_generation_prompt"] = chat.add_generation_prompt
        variables["continue_final_message"] = chat.continue_final_message
        text = self._render_protected(chat, renderer, messages, variables)
        if chat.add_generation_prompt and switch is False:
            return switched_off(text, traits), ReasoningState.NEVER
        state = reasoning_state(text, traits.reasoning_format, switch)
        continues_empty_reply = chat.continue_final_message and not reply.answer
        is_at_start = chat.add_generation_prompt or continues_empty_reply
        if state is ReasoningState.MAY_OPEN and not is_at_start:
            return text, ReasoningState.NEVER
        return text, state

    def _render_with_reasoning(
        self, chat: Chat, renderer: Renderer, earlier: list[TemplateMessage], reply: PartialReply
    ) -> tuple[str, ReasoningState]:
        """Have the template write the earlier messages, and append a reply that has reasoning."""
        reasoning_format = renderer.traits.reasoning_format
        assert reasoning_format is not None
        variables = self._variables(chat, renderer.traits, switch=True)
        variables["add_generation_prompt"] = True
        variables["continue_final_message"] = False
        text = self._render_protected(chat, renderer, earlier, variables)
        reasoning, answer = self.guard.protect([reply.reasoning, reply.answer], only_special=True)
        text = PartialReply(reasoning, answer).write_after(text, reasoning_format)
        state = ReasoningState.OPEN if reply.is_reasoning else ReasoningState.NEVER
        return text, state

    def _render_protected(
        self,
        chat: Chat,
        renderer: Renderer,
        messages: list[TemplateMessage],
        variables: dict[str, Any],
    ) -> str:
        """Render messages and the chat's tools, with the control tokens in them kept as text."""
        tools = self.guard.protect(chat.tools.definitions if chat.tools else ())
        return renderer.render([self._protected(message) for message in messages], tools, variables)

    def _protected(self, message: TemplateMessage) -> TemplateMessage:
        if message["role"] in ("user", "tool"):
            return cast(TemplateMessage, self.guard.protect(message))
        # A system prompt may teach the model its tags, and the model's own text may have them.
        texts = {key: value for key, value in message.items() if key in ("content", REASONING_KEY)}
        rest = {key: value for key, value in message.items() if key not in texts}
        protected = self.guard.protect(rest) | self.guard.protect(texts, only_special=True)
        return cast(TemplateMessage, protected)

    def _messages(self, chat: Chat, traits: Traits, with_media: bool) -> list[TemplateMessage]:
        """Return a chat's messages as templates read them, after any default system prompt."""
        part_type = partial(self._part_type, with_media=with_media)
        call_id = traits.tool_format_in_use.call_id
        turns = list(chat.messages)
        instructions: list[Message] = []
        if turns[0]["role"] in INSTRUCTION_ROLES:
            instructions.append(turns.pop(0))
        elif self._system_prompt:
            instructions.append({"role": "system", "content": self._system_prompt})
        messages = (*instructions, *self._opening_messages, *turns)
        return [normalise_message(message, part_type, call_id) for message in messages]

    def _variables(self, chat: Chat, traits: Traits, switch: bool | None) -> dict[str, Any]:
        """Return the template's variables that a request sets."""
        reserved = self._reserved & chat.template_kwargs.keys()
        if reserved:
            message = f"chat_template_kwargs may not set {min(reserved)}"
            raise RequestError(message, param="chat_template_kwargs")
        if chat.thinking and not (traits.reasoning_format or traits.switches):
            raise RequestError("this model's template has no thinking to enable", param="reasoning")
        variables: dict[str, Any] = self.guard.protect(chat.template_kwargs, only_special=True)
        if switch is not None:
            variables |= dict.fromkeys(traits.switches, switch)
        if chat.reasoning_effort in traits.efforts:
            variables["reasoning_effort"] = chat.reasoning_effort
        if chat.date:
            variables[NOW] = datetime.fromisoformat(chat.date)
        return variables

    def _part_type(self, given: Any, *, with_media: bool) -> str:
        """Return the template's word for a type of media part, or refuse the part."""
        if not self._part_types:
            message = f"this model is served for text only, not {given!r:.40}"
            raise RequestError(message, param="messages", code="text_only")
        if given not in KIND_OF_PART:
            raise refusal(f"this model takes text, images and video, not {given!r:.40}")
        if not with_media:
            raise refusal(f"this route takes text only, not {given!r:.40}")
        return self._part_types[KIND_OF_PART[given]]
