"""The reply of POST /v1/decisions"""

from __future__ import annotations

from collections.abc import Sequence

from backends.contract.output import Delta
from backends.contract.questions import Decision
from backends.contract.vectors import answers
from gateway.dialects.decisions.body import AnyQuestion, ChoiceQuestion, Predicate
from gateway.dialects.vectors import VectorsEncoder
from gateway.http.documents import Json
from gateway.serving.progress import Progress


class DecisionsEncoder(VectorsEncoder):
    def __init__(
        self, asked: Sequence[AnyQuestion], decision: Decision, progress: Progress
    ) -> None:
        super().__init__(progress)
        self._asked = asked
        self._decision = decision

    def whole(self, choices: list[Delta]) -> Json:
        totals = self.progress.totals()
        pairs = zip(self._asked, answers(self._decision, choices), strict=True)
        return {
            "model": self.progress.model,
            "answers": [
                {"type": asked.type, "name": asked.name, **_fields(asked, answer)}
                for asked, answer in pairs
            ],
            "usage": {
                "input_tokens": totals.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": totals.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": 0,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": totals.prompt_tokens,
            },
            **self.extra_fields(choices),
        }


def _fields(asked: AnyQuestion, answer: Json) -> Json:
    """Return an answer in System One's shape as OpenAI has it."""
    if isinstance(asked, Predicate):
        return {"probability": answer["noul"]}
    by_option = answer["probabilities"]
    if isinstance(asked, ChoiceQuestion):
        values = dict(zip(by_option, (choice.value for choice in asked.choices), strict=True))
        listed = [{"value": values[name], "probability": by_option[name]} for name in by_option]
        fields = {"choice": values[answer["choice"]], "probabilities": listed}
    else:
        listed = [
            {"value": number, "label": level.label, "probability": by_option[str(number)]}
            for number, level in enumerate(asked.levels)
        ]
        fields = {"score": answer["score"], "probabilities": listed}
    return fields | {"confidence": answer["confidence"]}
