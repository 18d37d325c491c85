"""Chooses the drafts with which a step is expected to give the most tokens a second."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from scheduler.sequence import Sequence
from scheduler.step_costs import MOST_ROWS, StepCosts

# Less likely tokens are left out, which keeps planning quick.
_LEAST_CHANCE = 0.05


class Offer(NamedTuple):
    """A sequence's two possible drafts, each as the chance of being right up to each token."""

    by_lookup: list[float]
    by_drafter: list[float]


class DraftPlan(NamedTuple):
    """How many tokens each sequence takes from its match, or else from the drafter."""

    tokens_per_time: float
    by_lookup: dict[Sequence, int]
    by_drafter: dict[Sequence, int]


def plan_drafts(offers: Mapping[Sequence, Offer], decodes: int, costs: StepCosts) -> DraftPlan:
    """Return the best plan for a step that has `decodes` rows without its drafts."""
    most_passes = max((len(offer.by_drafter) for offer in offers.values()), default=0)
    plans = [_plan_for(passes, offers, decodes, costs) for passes in range(most_passes + 1)]
    return max(plans, key=lambda plan: plan.tokens_per_time)


def _plan_for(
    passes: int, offers: Mapping[Sequence, Offer], decodes: int, costs: StepCosts
) -> DraftPlan:
    """Return the best plan that pays for this many passes of the drafter, which all share."""
    with_drafter = set()
    rows: list[tuple[float, Sequence]] = []
    for sequence, offer in offers.items():
        chances = offer.by_lookup
        if sum(offer.by_drafter[:passes]) > sum(chances):
            chances = offer.by_drafter[:passes]
            with_drafter.add(sequence)
        rows += [(chance, sequence) for chance in chances if chance >= _LEAST_CHANCE]
    rows.sort(key=lambda row: row[0], reverse=True)

    drafting_cost = passes * costs.pass_share * costs.of_rows(decodes)
    tokens = float(decodes)
    rates = [tokens / (costs.of_rows(decodes) + drafting_cost)]
    for count, (chance, _) in enumerate(rows[: MOST_ROWS - decodes], 1):
        tokens += chance
        rates.append(tokens / (costs.of_rows(decodes + count) + drafting_cost))

    best = max(rates)
    total = costs.rows_to_try(decodes + rates.index(best), decodes, decodes + len(rates) - 1)
    plan = DraftPlan(best, by_lookup={}, by_drafter={})
    for sequence, length in Counter(sequence for _, sequence in rows[: total - decodes]).items():
        lengths = plan.by_drafter if sequence in with_drafter else plan.by_lookup
        lengths[sequence] = length
    return plan
