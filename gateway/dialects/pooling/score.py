"""POST /v1/score"""

from __future__ import annotations

from dataclasses import replace

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.vectors import values_of
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.pooling.fields import ListEncoder, PoolingFields
from gateway.dialects.vectors import pooling_request
from gateway.http.documents import Json
from gateway.http.fields import Counted, Integer, agreed
from gateway.serving.job import Job

Texts = str | list[str] | None
_AS_QUERIES = "The same as `queries`."
_AS_DOCUMENTS = "The same as `documents`."


class ScoreBody(PoolingFields):
    refused_unless = {
        **PoolingFields.refused_unless,
        "max_tokens_per_query": (0,),
        "chat_template_kwargs": ({},),
        # SGLang's route of this name scores a language model's tokens.
        "label_token_ids": (),
    }
    counted = dict.fromkeys(
        ("queries", "text_1", "data_1", "documents", "items", "text_2", "data_2"),
        Counted(limit="inputs", noun="texts"),
    )

    queries: Texts = Field(None, description="One query for all documents, or one for each.")
    text_1: Texts = Field(None, description=_AS_QUERIES)
    data_1: Texts = Field(None, description=_AS_QUERIES)
    documents: Texts = Field(None, description="The second text of each pair.")
    items: Texts = Field(None, description=_AS_DOCUMENTS)
    text_2: Texts = Field(None, description=_AS_DOCUMENTS)
    data_2: Texts = Field(None, description=_AS_DOCUMENTS)
    instruction: str | None = None
    max_tokens_per_doc: Integer = Field(0, ge=0, description="Cut documents to so many tokens.")


def parse_score(body: ScoreBody, context: ParseContext) -> ParsedRequest:
    queries = _listed(agreed(queries=body.queries, text_1=body.text_1, data_1=body.data_1))
    documents = _listed(
        agreed(documents=body.documents, items=body.items, text_2=body.text_2, data_2=body.data_2)
    )
    if not queries or len(queries) not in (1, len(documents)):
        message = f"queries needs one text, or one for each of the {len(documents)} documents"
        raise RequestError(message, param="queries")
    pooling = body.pooling(task="score", queries=queries, instruction=body.instruction)
    if most := body.max_tokens_per_doc:
        most_tokens = min(most, pooling.most_tokens or most)
        pooling = replace(pooling, truncate=True, most_tokens=most_tokens)
    request = pooling_request(documents, pooling, context.limits, "documents")
    job = Job(body.model, [replace(request, cache_salt=body.cache_salt)])
    return ParsedRequest(job, ScoreEncoder(context.progress))


def _listed(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else texts or []


class ScoreEncoder(ListEncoder):
    id_prefix = "score-"

    def item(self, choice: Delta) -> Json:
        return {"object": "score", "score": values_of(choice).item()}
