"""Renders a conversation with the model's own chat template."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from backends.chat.formats.families.hermes import FORMAT as GENERIC
from backends.chat.messages.normalising import (
    KNOWN_KEYS,
    REASONING_KEY,
    TemplateMessage,
    join_content,
    plain_message,
)
from backends.chat.messages.parts import KIND_OF_PART, refusal
from backends.chat.parsing.shape import ReasoningState, ReplyShape
from backends.chat.templates.losses import Tagged
from backends.chat.templates.probe import QUESTION, declared_thought_format, says
from backends.chat.templates.reasoning import Begun, switched_off, thinking_after, wanted_switch
from backends.chat.templates.rewriting import RESULT_TAGS, Rewritten
from backends.chat.templates.tool_listing import fully_shown
from backends.chat.templates.traits import SWITCHES, Traits, in_parts, probe_traits
from backends.contract.checks import check_token_ids
from backends.contract.errors import RequestError, one_line
from backends.contract.request import Chat
from backends.text.control_tokens import ControlTokenGuard
from backends.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Rendered:
    # It still carries the guard's marks.
    text: str
    shape: ReplyShape


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        defaults: Mapping[str, Any],
        part_types: Mapping[str, str] | None = None,
        system_prompt: str = "",
    ) -> None:
        """A vision model has `part_types`: what its template calls an image and a video."""
        self.tokenizer, self._part_types = tokenizer, part_types or {}
        self._pretrained, self._defaults = tokenizer.pretrained, defaults
        self._system_prompt = system_prompt
        named = self._pretrained.chat_template or {}
        named = named if isinstance(named, dict) else {"default": named}
        self._plain, tooled = (self._probe(named.get(name)) for name in ("default", "tool_use"))
        # The generic rendering gives a template no tools, which one made for tools may need.
        self._tooled = tooled if tooled and (tooled.tool_format or tooled.chats) else self._plain
        self.guard = ControlTokenGuard(tokenizer, self._tags())
        # These would reach transformers' own arguments, among them the template itself.
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}

    @property
    def formats(self) -> dict[str, str | None]:
        """The names of how the model writes calls and thoughts."""
        if (traits := self._tooled) is None:
            return {}
        return {
            "tool_format": traits.tool_format.name if traits.tool_format else "generic",
            "thought_format": traits.reasoning_format.name if traits.reasoning_format else None,
        }

    @property
    def marker_ids(self) -> frozenset[int]:
        """The tokens that those formats are written with."""
        shapes = (
            ReplyShape(ReasoningState.NEVER, each.reasoning_format, each.tool_format or GENERIC)
            for each in (self._plain, self._tooled)
            if each
        )
        return frozenset(self.tokenizer.added_within([t for each in shapes for t in each.texts]))

    def render(self, chat: Chat, *, with_media: bool = False) -> Rendered:
        """`with_media` is for callers that go on to expand the one placeholder that each image or
        video leaves."""
        traits = self._traits(chat)
        try:
            return self._render(chat, traits, with_media)
        except RequestError:
            raise
        except Exception as error:
            cause = self.guard.restore(one_line(error))[:300]
            raise refusal(f"the model's chat template refused the messages: {cause}") from error

    def ignored(self, chat: Chat) -> Iterator[str]:
        """The names of the hints that this template has no use for."""
        traits = self._traits(chat)
        if chat.reasoning_effort and chat.reasoning_effort not in traits.efforts:
            yield "reasoning_effort"
        understood = SWITCHES if traits.reasoning_format or traits.switches else ()
        for name in chat.template_kwargs:
            if name not in understood and name not in traits.source:
                yield f"chat_template_kwargs.{name}"
        others = {key for message in chat.messages for key in message.keys() - KNOWN_KEYS}
        # Reading the source for each of very many keys would cost more than it tells.
        yield from (f"messages.{key}" for key in sorted(others)[:64] if key not in traits.source)
        named = (each for each in chat.messages if each["role"] not in ("user", "tool"))
        if not traits.names and any(each.get("name") for each in named):
            yield "messages.name"

    def encode(
        self, prompt: str | Chat, most_tokens: int, *, add_special_tokens: bool
    ) -> list[int] | None:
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

    def describe(self) -> dict[str, Any]:
        names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
        found = {name: getattr(self._pretrained, name) for name in names}
        return {"tokenizer_class": type(self._pretrained).__name__, **found}

    def _tags(self) -> list[int]:
        """Many vocabularies do not call the likes of `<tool_response>` special. Some also have
        added tokens for words and for whitespace."""
        samples = [each.sample for each in (self._plain, self._tooled) if each]
        tokens = {*self.tokenizer.added_within([*samples, *RESULT_TAGS]), *self.marker_ids}
        return [each for each in tokens if self.tokenizer.added[each].content[0] in "<["]

    def _protected(self, message: TemplateMessage) -> TemplateMessage:
        """A system prompt may teach the model its tags, and the model's own text may have them."""
        if message["role"] in ("user", "tool"):
            return cast(TemplateMessage, self.guard.protect(message))
        own = {key: value for key, value in message.items() if key in ("content", REASONING_KEY)}
        rest = self.guard.protect({key: value for key, value in message.items() if key not in own})
        return cast(TemplateMessage, rest | self.guard.protect(own, only_special=True))

    def _probe(self, source: str | None) -> Traits | None:
        if not source:
            return None
        tokens = {each.content for each in self.tokenizer.added.values()}
        traits = probe_traits(source, partial(self._apply, source), tokens)
        declared = declared_thought_format(getattr(self._pretrained, "response_template", None))
        return replace(traits, reasoning_format=traits.reasoning_format or declared)

    def _apply(self, source: str, messages: Sequence[TemplateMessage], **variables: Any) -> str:
        settings = {**self._defaults, **variables, "chat_template": source, "tokenize": False}
        return str(self._pretrained.apply_chat_template(list(messages), **settings))

    def _traits(self, chat: Chat) -> Traits:
        if (traits := self._tooled if chat.tools else self._plain) is None:
            raise RequestError("this model has no chat template; use /v1/completions")
        return traits

    def _render(self, chat: Chat, traits: Traits, with_media: bool) -> Rendered:
        thoughts, calls = traits.reasoning_format, traits.tool_format or GENERIC
        part_type = partial(self._part_type, with_media=with_media)
        messages = [plain_message(each, part_type, calls.call_id) for each in chat.messages]
        if self._system_prompt and chat.messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, says("system", self._system_prompt))
        switch = wanted_switch(chat, self._defaults)
        begun = _begun(chat, messages[-1], traits) if chat.continue_final_message else None
        opens_turn, continues = chat.add_generation_prompt, chat.continue_final_message
        if begun and begun.thought is not None:
            messages, switch, opens_turn, continues = messages[:-1], True, True, False
        variables = self._variables(chat, traits, switch)
        text = self._checked(
            list(map(self._protected, messages)),
            self._listed(self.guard.protect(chat.tools.definitions if chat.tools else ()), traits),
            traits,
            variables | {"add_generation_prompt": opens_turn, "continue_final_message": continues},
        )
        thinking = thinking_after(text, thoughts, switch)
        if begun and thoughts and begun.thought is not None:
            own = self.guard.protect([begun.thought, begun.answer], only_special=True)
            text = Begun(*own).after(text, thoughts)
            thinking = ReasoningState.OPEN if begun.is_thinking else ReasoningState.NEVER
        elif opens_turn and switch is False:
            text, thinking = switched_off(text, traits), ReasoningState.NEVER
        elif not opens_turn and thinking is ReasoningState.MAY_OPEN and (not begun or begun.answer):
            thinking = ReasoningState.NEVER
        answer = begun.answer if begun else ""
        shape = ReplyShape(thinking, thoughts, calls if chat.tools else None, answer_so_far=answer)
        return Rendered(text, shape)

    def _listed(self, tools: list[Any], traits: Traits) -> list[Any]:
        if traits.whole_schemas or not (traits.tools and traits.tool_format):
            return tools
        question = in_parts([QUESTION]) if traits.needs_parts else [QUESTION]

        def render(tool: Mapping[str, Any]) -> str:
            # A template may fail with any exception.
            with contextlib.suppress(Exception):
                return self._apply(traits.source, question, tools=[tool])
            return ""

        return [fully_shown(tool, render) for tool in tools]

    def _checked(
        self,
        messages: list[TemplateMessage],
        tools: list[Any],
        traits: Traits,
        variables: dict[str, Any],
    ) -> str:
        def prompt(messages: list[TemplateMessage], tools: list[Any]) -> str:
            default_system = partial(self._default_system, traits, variables)
            turns = Rewritten(messages, tools, traits, default_system)
            tools_shown = turns.tools or None
            return turns.finish(
                self._apply(traits.source, turns.messages, tools=tools_shown, **variables)
            )

        text, tagged = prompt(messages, tools), Tagged(messages, tools)
        tagged.check(prompt(tagged.messages, tagged.tools))
        return text

    def _default_system(self, traits: Traits, variables: dict[str, Any]) -> str:
        """What the template writes in the place of a missing system message. It may have a date."""
        settings = variables | {"add_generation_prompt": True, "continue_final_message": False}
        mark, shaped = "A probing system message.", in_parts if traits.needs_parts else list
        with contextlib.suppress(Exception):
            without = self._apply(traits.source, shaped([QUESTION]), **settings)
            given = self._apply(traits.source, shaped([says("system", mark), QUESTION]), **settings)
            before, found, after = given.partition(mark)
            if found and without.startswith(before) and without.endswith(after):
                return without[len(before) : len(without) - len(after)]
        return ""

    def _variables(self, chat: Chat, traits: Traits, switch: bool | None) -> dict[str, Any]:
        if reserved := self._reserved & chat.template_kwargs.keys():
            message = f"chat_template_kwargs may not set {min(reserved)}"
            raise RequestError(message, param="chat_template_kwargs")
        if chat.thinking and not (traits.reasoning_format or traits.switches):
            raise RequestError("this model's template has no thinking to enable", param="reasoning")
        variables: dict[str, Any] = self.guard.protect(chat.template_kwargs, only_special=True)
        if switch is not None:
            variables |= dict.fromkeys(traits.switches, switch)
        if chat.reasoning_effort in traits.efforts:
            variables["reasoning_effort"] = chat.reasoning_effort
        return variables

    def _part_type(self, given: Any, *, with_media: bool) -> str:
        if not self._part_types:
            takes = "this model is served for text only"
        elif given not in KIND_OF_PART:
            takes = "this model takes text, images and video"
        elif not with_media:
            takes = "this route takes text only"
        else:
            return self._part_types[KIND_OF_PART[given]]
        code = None if self._part_types else "text_only"
        raise RequestError(f"{takes}, not {given!r:.40}", param="messages", code=code)


def _begun(chat: Chat, message: TemplateMessage, traits: Traits) -> Begun:
    """For a model without thoughts, the message's own becomes part of its text."""
    if chat.add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt exclude each other",
            param="continue_final_message",
        )
    if REASONING_KEY in message and not traits.reasoning_format:
        message["content"] = join_content(message.pop(REASONING_KEY), message["content"])
    begun, marker = (
        Begun.of(message, traits.reasoning_format),
        (traits.tool_format or GENERIC).marker,
    )
    if "tool_calls" in message or (chat.tools and marker and marker in begun.answer):
        raise refusal("a message with tool calls cannot be continued; add their results instead")
    return begun
