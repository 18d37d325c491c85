"""The request fields for thinking, under the names that each server gives them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

from backends.contract.checks import check_number
from backends.contract.errors import RequestError
from backends.contract.request import Chat
from backends.contract.sampling import NO_LIMIT
from gateway.http.fields import Integer, WireModel, agreed


class Reasoning(WireModel):
    reported_unless = {"summary": ()}

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Integer | None = None
    exclude: bool = False


class ThinkingSwitch(WireModel):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Integer | None = None


class ThinkingFields(WireModel):
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: ThinkingSwitch | None = None
    enable_thinking: bool | None = None
    think: bool | str | None = None
    thinking_token_budget: Integer | None = None
    thinking_budget: Integer | None = None
    thinking_budget_tokens: Integer | None = None
    include_reasoning: bool = True

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude

    def with_thinking(self, chat: Chat) -> Chat:
        """Return the chat with the switch, the effort and the budget that these fields give."""
        effort = agreed(
            reasoning_effort=self.reasoning_effort,
            reasoning=self.reasoning.effort,
            think=self.think if isinstance(self.think, str) else None,
        )
        demands = self._demands(effort)
        # Clients send these to any model, so they are template variables, which one may lack.
        wishes = {value for value in (self.enable_thinking, self.think) if isinstance(value, bool)}
        if len(demands | wishes) > 1:
            raise RequestError("thinking is switched both on and off", param="reasoning")
        template_kwargs = dict(self.chat_template_kwargs)
        if wishes:
            template_kwargs["enable_thinking"] = wishes.pop()
        return replace(
            chat,
            template_kwargs=template_kwargs,
            thinking=demands.pop() if demands else None,
            reasoning_effort=None if effort == "none" else effort,
            thinking_budget=self._budget(),
        )

    def _demands(self, effort: str | None) -> set[bool]:
        """Return the settings of the switches that a model must honour or refuse."""
        demands = set()
        if effort == "none":
            demands.add(False)
        if self.reasoning.enabled is not None:
            demands.add(self.reasoning.enabled)
        if self.thinking and self.thinking.type != "adaptive":
            demands.add(self.thinking.type == "enabled")
        return demands

    def _budget(self) -> int | None:
        given = {
            "thinking_token_budget": self.thinking_token_budget,
            "thinking_budget": self.thinking_budget,
            "thinking_budget_tokens": self.thinking_budget_tokens,
            "reasoning": self.reasoning.max_tokens,
            "thinking": self.thinking.budget_tokens if self.thinking else None,
        }
        for name, tokens in given.items():
            check_number(name, tokens or 0, NO_LIMIT, 2**31 - 1, whole=True)
        budget = agreed(**given)
        return None if budget == NO_LIMIT else budget
