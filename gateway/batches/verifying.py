"""Checks a saved reply by making it again, with its own text as the draft."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import orjson

from backends.contract.errors import RequestError
from backends.contract.fingerprint import have_other_formats
from backends.contract.output import Delta
from backends.contract.receipt import Receipt, fingerprint_in, joined, parse_receipts
from gateway.batches.rows import Row
from gateway.batches.saved_replies import first_difference, first_other_token, texts_in
from gateway.dialects.dialect import Endpoint
from gateway.http.documents import Json
from gateway.pipeline.parsing import parse_request
from gateway.pipeline.writer import ReplyWriter
from gateway.serving.admission import admit
from gateway.serving.reading import load_document
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

# A reply that differs in one of these is another model's. With other settings, it may be true.
_OF_THE_WEIGHTS = {"weights", "adapter", "projector"}


class Outcome(enum.Enum):
    TRUE = enum.auto()
    FALSE = enum.auto()
    UNCHECKED = enum.auto()


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    cause: str = ""


async def verify(service: Service, endpoint: Endpoint, row: Row, saved: Json) -> Verdict:
    """Judge the body of a reply to a row."""
    if "receipt" not in saved:
        return Verdict(Outcome.UNCHECKED, "it has no receipt")
    state = RequestState(row.id)
    try:
        claimed = Receipt.parse(saved["receipt"])
        asked = _receipts_sent_with(row)
        deltas, made = await _made_again(service, state, endpoint, row, saved)
    except RequestError as error:
        return Verdict(Outcome.UNCHECKED, str(error))
    if "receipt" not in made:
        return Verdict(Outcome.UNCHECKED, "this model's backend gives no receipts")
    found = Receipt.parse(made["receipt"])
    place = first_other_token(saved, made, deltas) or first_difference(saved, made)
    if parts := claimed.model_differences(found.identity, found.parts):
        return _judge_other_model(claimed, found, parts, place)
    causes = [f"its receipt has another {name:.60}" for name in _differences(claimed, found)]
    if asked and joined(asked).differences(found):
        causes.append("it is not the reply on the request's own receipt")
    cause = "; ".join(filter(None, [place, *causes]))
    if not cause:
        return Verdict(Outcome.TRUE)
    if not state.progress.backend_info().exact:
        return Verdict(Outcome.UNCHECKED, f"{cause}; but this backend's bits may vary")
    return Verdict(Outcome.FALSE, cause)


def _receipts_sent_with(row: Row) -> list[Receipt]:
    given = orjson.loads(row.body).get("receipt")
    return [] if given is None else parse_receipts(given)


def _differences(claimed: Receipt, found: Receipt) -> list[str]:
    """Name what is untrue in a receipt of the right identity, even if it changes no reply."""
    names = claimed.differences(found)
    if claimed.date != found.date:
        names.append("date")
    if claimed.parts != found.parts:
        names.append("list of parts")
    return names


async def _made_again(
    service: Service, state: RequestState, endpoint: Endpoint, row: Row, saved: Json
) -> tuple[list[Delta], Json]:
    """Answer a row with the saved reply's seed and date. Return the deltas and the body."""
    with service.tracking(state):
        document = await load_document(service, state, row.body, endpoint.body)
        document["receipt"] = saved["receipt"]
        parsed = await parse_request(service, state, endpoint, document)
        # The ids of a response's items follow from it.
        parsed.encoder.id = str(saved.get("id"))
        requests = [replace(each, expected_texts=texts_in(saved)) for each in parsed.job.requests]
        # A refusal would not say where the two part.
        job = replace(parsed.job, requests=requests, receipts=())
        async with admit(service, state, job) as stream:
            deltas = [delta async for delta in stream]
        response = await ReplyWriter(service, state, endpoint, parsed).whole(deltas)
    return deltas, orjson.loads(response.body)


def _judge_other_model(
    claimed: Receipt, found: Receipt, parts: Sequence[str], place: str | None
) -> Verdict:
    theirs = fingerprint_in(claimed.identity)
    ours = fingerprint_in(found.identity)
    named = [f"fingerprint ({theirs:.100})" if part == "fingerprint" else part for part in parts]
    cause = f"it was made with other {', '.join(named):.300}"
    if have_other_formats(theirs, ours) or _OF_THE_WEIGHTS.intersection(parts):
        return Verdict(Outcome.FALSE, "; ".join(filter(None, [place, cause])))
    return Verdict(Outcome.UNCHECKED, f"{cause}; check it with the server's version and flags")
