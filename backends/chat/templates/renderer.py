"""Renders messages and tools with one template, so that none of their text is lost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from backends.chat.messages.normalising import TemplateMessage, in_parts, with_markers
from backends.chat.templates.clock import NOW, stopped_at
from backends.chat.templates.format_detection import declared_reasoning_format
from backends.chat.templates.go.template import GoTemplate
from backends.chat.templates.losses import TaggedConversation
from backends.chat.templates.rewriting import RewrittenConversation
from backends.chat.templates.samples import QUESTION, RESULT, TOOLS, tool_call_message
from backends.chat.templates.tool_listing import fully_shown
from backends.chat.templates.traits import probe_traits
from backends.contract.messages import ContentPart
from backends.text.tokenizer import Tokenizer

_SAMPLE_SYSTEM_TEXT = "A probing system message."
_BEFORE_MEDIA = "Probing before."
_AFTER_MEDIA = "Probing after."


class Renderer:
    """One of a model's templates, with its traits. `defaults` are the server's variables.

    `markers` has the text for each type of media part, in case the template takes only text.
    """

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        defaults: Mapping[str, Any],
        markers: Mapping[str, str] | None = None,
    ) -> None:
        self._source = source
        self._pretrained = tokenizer.pretrained
        self._added_bos = tokenizer.added_bos
        self._defaults = defaults
        added_tokens = {added.content for added in tokenizer.added.values()}
        traits = probe_traits(source, self._apply, added_tokens)
        if traits.reasoning_format is None:
            response_template = getattr(self._pretrained, "response_template", None)
            traits = replace(traits, reasoning_format=declared_reasoning_format(response_template))
        self.traits = traits
        self._markers = markers if markers and not self._shows_images(markers["image"]) else None
        self._result_markers: dict[str, str] = {}

    def render(
        self, messages: list[TemplateMessage], tools: list[Any], variables: dict[str, Any]
    ) -> str:
        """Return the prompt, or refuse a conversation of which the template would lose text."""
        traits = self.traits
        if self._markers:
            messages = [with_markers(message, self._markers) for message in messages]
        elif traits.tool_format and traits.shows_results:
            messages = [self._with_results_media(message) for message in messages]
        if traits.tool_format and traits.shows_tools and not traits.shows_whole_schemas:
            tools = [fully_shown(tool, self._render_tool) for tool in tools]
        prompt = self._render_rewritten(messages, tools, variables)
        tagged = TaggedConversation(messages, tools)
        tagged.check(self._render_rewritten(tagged.messages, tagged.tools, variables))
        return prompt

    def _shows_images(self, marker: str) -> bool:
        question: TemplateMessage = {"role": "user", "content": [{"type": "image"}]}
        return marker in self._render_sample([question], add_generation_prompt=True)

    def _with_results_media(self, message: TemplateMessage) -> TemplateMessage:
        """Write the markers of a tool result's media, where the template would drop them."""
        content = message["content"]
        if message["role"] != "tool" or isinstance(content, str):
            return message
        types = {part["type"] for part in content} - {"text"}
        for part_type in types - self._result_markers.keys():
            self._result_markers[part_type] = self._marker_that_results_lack(part_type)
        if not all(self._result_markers[part_type] for part_type in types):
            return message
        return with_markers(message, self._result_markers)

    def _marker_that_results_lack(self, part_type: str) -> str:
        """Return the template's marker for a user's part, or "" if a tool's part gets it too."""
        content: list[ContentPart] = [
            {"type": "text", "text": _BEFORE_MEDIA},
            {"type": part_type},
            {"type": "text", "text": _AFTER_MEDIA},
        ]
        from_user = self._render_sample([QUESTION | {"content": content}])
        marker = from_user.partition(_BEFORE_MEDIA)[2].partition(_AFTER_MEDIA)[0].strip()
        call = tool_call_message(as_text=self.traits.needs_arguments_as_text)
        messages = [QUESTION, call, RESULT | {"content": content}]
        return "" if marker in self._render_sample(messages, tools=TOOLS) else marker

    def _render_rewritten(
        self, messages: list[TemplateMessage], tools: list[Any], variables: dict[str, Any]
    ) -> str:
        default_system = partial(self._default_system, variables)
        rewritten = RewrittenConversation(messages, tools, self.traits, default_system)
        rendered = self._apply(rewritten.messages, tools=rewritten.tools or None, **variables)
        return rewritten.finish(rendered)

    def _render_tool(self, tool: Mapping[str, Any]) -> str:
        return self._render_sample([QUESTION], tools=[tool], add_generation_prompt=True)

    def _default_system(self, variables: dict[str, Any]) -> str:
        """Return what the template writes in the place of a missing system message.

        It is found anew each time, since it may have a date.
        """
        variables = variables | {"add_generation_prompt": True, "continue_final_message": False}
        system: TemplateMessage = {"role": "system", "content": _SAMPLE_SYSTEM_TEXT}
        without_system = self._render_sample([QUESTION], **variables)
        with_system = self._render_sample([system, QUESTION], **variables)
        before, is_shown, after = with_system.partition(_SAMPLE_SYSTEM_TEXT)
        if is_shown and without_system.startswith(before) and without_system.endswith(after):
            return without_system[len(before) : len(without_system) - len(after)]
        return ""

    def _render_sample(self, messages: list[TemplateMessage], /, **variables: Any) -> str:
        """Render messages of our own, or return "" if the template refuses them."""
        if self.traits.needs_parts:
            messages = in_parts(messages)
        try:
            return self._apply(messages, **variables)
        except Exception:  # A template may refuse with any exception.
            return ""

    def _apply(self, messages: Sequence[TemplateMessage], /, **variables: Any) -> str:
        variables = {**self._defaults, **variables}
        source = self._source
        now = variables.pop(NOW, None)
        if isinstance(source, GoTemplate):
            # Unlike a Jinja template, it may leave BOS to the tokenizer.
            prompt = source.render(messages, now, **variables)
            return self._added_bos + prompt.removeprefix(self._added_bos)
        if now:
            source, variables[NOW] = stopped_at(now, source)
        settings = {**variables, "chat_template": source, "tokenize": False}
        return str(self._pretrained.apply_chat_template(list(messages), **settings))
