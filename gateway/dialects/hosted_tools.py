"""Tools that a provider runs on its own servers, such as a web search. We run none."""

from __future__ import annotations

from backends.contract.errors import RequestError


def only_hosted_tools(kind: str) -> RequestError:
    """Return the refusal of a request whose tools are all hosted ones.

    Its client would take the model's own words for the results of a web search.
    """
    message = (
        f"this server does not run hosted tools such as {kind!r:.60}, and tools has no others; "
        "offer a function that the client runs"
    )
    return RequestError(message, param="tools", code="unsupported_parameter")
