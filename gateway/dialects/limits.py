"""The limits on a generation, which hold in every dialect."""

from __future__ import annotations

from collections.abc import Sequence

from backends.contract.checks import check_number
from backends.contract.request import GenerationRequest
from gateway.config.schema import Limits
from gateway.http.fields import check_at_most


def check_limits(requests: Sequence[GenerationRequest], limits: Limits) -> None:
    for request in requests:
        params = request.sampling
        check_number("n", request.n, 1, limits.choices, whole=True)
        check_at_most(len(params.stop), limits.stop_strings, "stop strings", "stop")
        longest = max(map(len, params.stop), default=0)
        check_at_most(longest, limits.stop_string_length, "characters in a stop string", "stop")
        for name, ids in (
            ("logit_bias", params.logit_bias),
            ("stop_token_ids", params.stop_token_ids),
            ("token_ids_logprob", request.probe_ids),
        ):
            check_at_most(len(ids), limits.bias_entries, f"entries in {name}", name)
    choices = sum(request.choices for request in requests)
    check_at_most(choices, limits.choices, "choices (n times prompts)", "n")
