"""The limits on a generation, which hold in every dialect."""

from __future__ import annotations

from collections.abc import Sequence

from backends.contract.checks import check_number
from backends.contract.request import GenerationRequest
from gateway.config.schema import Limits
from gateway.http.fields import check_at_most


def check_top_logprobs(name: str, count: int, limits: Limits) -> None:
    """Check how many alternatives are asked for, in the API's field `name`."""
    check_at_most(count, limits.top_logprobs, f"alternatives in {name}", name, "top_logprobs")
    check_number(name, count, 0, limits.top_logprobs, whole=True)


def check_limits(requests: Sequence[GenerationRequest], limits: Limits) -> None:
    """Check the limits that only whole requests can show."""
    choices = sum(request.choices for request in requests)
    check_at_most(choices, limits.choices, "choices (n times prompts)", "n", "choices")
    for request in requests:
        check_number("n", request.n, 1, limits.choices, whole=True)
        longest = max(map(len, request.sampling.stop), default=0)
        what = "characters in a stop string"
        check_at_most(longest, limits.stop_string_length, what, "stop", "stop_string_length")
