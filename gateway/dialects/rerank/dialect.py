"""The routes for reranking. An error has Cohere's and Jina's fields beside OpenAI's."""

from __future__ import annotations

from dataclasses import replace

from backends.contract.errors import RequestError
from gateway.dialects.dialect import Endpoint
from gateway.dialects.openai.dialect import DIALECT as OPENAI
from gateway.dialects.rerank.rerank import RerankBody, parse_rerank
from gateway.http.described import Operation
from gateway.http.documents import Json

_RERANK = Operation(
    "Retrieval",
    "`results`, the best first. `truncated` lists the documents that were cut.",
    body=RerankBody,
    example={"query": "What turns a tide mill?", "documents": ["The wind.", "The ebbing sea."]},
    summary="Order documents by how well they answer a query.",
)


def _render(error: RequestError) -> Json:
    return {"message": str(error), "detail": str(error), **OPENAI.errors.render(error)}


_V1, _V2 = (
    Endpoint(f"/{version}/rerank", f"rerank_{version}", _RERANK, parse_rerank, can_stream=False)
    for version in ("v1", "v2")
)
DIALECT = replace(
    OPENAI,
    endpoints=[_V1, _V2, *map(_V1.also_at, ("/rerank", "/reranking", "/v1/reranking"))],
    routes=[],
    errors=replace(OPENAI.errors, render=_render),
)
