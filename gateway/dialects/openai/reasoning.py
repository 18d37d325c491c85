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
    hints = {"summary": ()}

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
        effort = agreed(
            reasoning_effort=self.reasoning_effort,
            reasoning=self.reasoning.effort,
            think=self.think if isinstance(self.think, str) else None,
        )
        kind = self.thinking.type if self.thinking else ""
        firm = {
            False if effort == "none" else None,
            self.reasoning.enabled,
            {"enabled": True, "disabled": False}.get(kind),
        } - {None}
        # Clients send these to any model, so they are template variables, which one may lack.
        soft = {self.enable_thinking, self.think if isinstance(self.think, bool) else None} - {None}
        if len(firm | soft) > 1:
            raise RequestError("thinking is switched both on and off", param="reasoning")
        return replace(
            chat,
            template_kwargs=self.chat_template_kwargs
            | ({"enable_thinking": all(soft)} if soft else {}),
            thinking=next(iter(firm), None),
            reasoning_effort=None if effort == "none" else effort,
            thinking_budget=self._budget(),
        )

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
        return None if (budget := agreed(**given)) == NO_LIMIT else budget
