"""Makes a test's drafts independent of how long its steps take."""

from array import array

from scheduler.lookup import PromptLookup
from scheduler.sequence import Match
from scheduler.step_costs import StepCosts


def keep_first_costs(monkeypatch):
    monkeypatch.setattr(StepCosts, "note_decodes", lambda *_: None)


def draft_without_lookup(monkeypatch):
    keep_first_costs(monkeypatch)
    monkeypatch.setattr(PromptLookup, "find", lambda *_: Match(0, array("i")))
