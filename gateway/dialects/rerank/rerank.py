"""POST /v1/rerank and POST /v2/rerank"""

from __future__ import annotations

from typing import Any

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import Pooling
from backends.contract.vectors import ranking
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.vectors import VectorsEncoder, pooling_request
from gateway.http.documents import Json
from gateway.http.fields import Counted, Integer, WireModel, agreed
from gateway.serving.job import Job
from gateway.serving.progress import Progress


class RerankBody(WireModel):
    refused_unless = {"max_chunks_per_doc": (1,), "use_activation": (True,)}
    reported_unless = {"priority": (0,)}
    counted = {"documents": Counted(limit="inputs", noun="documents")}
    text_limit = "input_bytes"

    model: str | None = None
    query: str
    documents: list[str | dict[str, Any]]
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=64)
    top_n: Integer | None = Field(None, ge=1)
    return_documents: bool = False
    instruction: str | None = None
    max_tokens_per_doc: Integer | None = Field(None, ge=1)
    truncate: bool | None = None
    # Jina's name.
    truncation: bool | None = None

    def texts(self) -> list[str]:
        return [self._text(document) for document in self.documents]

    def _text(self, document: str | Json) -> str:
        if isinstance(document, str):
            return document
        texts = {name: document.get(name) for name in self.rank_fields}
        if lacking := [name for name, text in texts.items() if not isinstance(text, str)]:
            raise RequestError(f"a document has no text in {lacking[0]!r:.60}", param="documents")
        return "\n".join(map(str, texts.values()))

    def pooling(self) -> Pooling:
        # Both APIs cut long documents unless told otherwise.
        cuts = agreed(truncate=self.truncate, truncation=self.truncation) is not False
        if self.max_tokens_per_doc and not cuts:
            raise RequestError("max_tokens_per_doc needs truncate", param="max_tokens_per_doc")
        return Pooling(
            self.query, self.instruction, truncate=cuts, most_tokens=self.max_tokens_per_doc
        )


def parse_rerank(body: RerankBody, context: ParseContext) -> ParsedRequest:
    request = pooling_request(body.texts(), body.pooling(), context.limits, "documents")
    return ParsedRequest(Job(body.model, [request]), RerankEncoder(body, context.progress))


class RerankEncoder(VectorsEncoder):
    id_prefix = "rerank-"

    def __init__(self, body: RerankBody, progress: Progress) -> None:
        super().__init__(progress)
        self._body = body

    def whole(self, choices: list[Delta]) -> Json:
        results = ranking(choices, self._body.top_n)
        if self._body.return_documents:
            for result in results:
                document = self._body.documents[result["index"]]
                result["document"] = {"text": document} if isinstance(document, str) else document
        usage = self.usage()
        return {
            "id": self.id,
            "model": self.progress.model,
            "results": results,
            "usage": usage,
            "meta": {"tokens": {"input_tokens": usage["prompt_tokens"], "output_tokens": 0}},
            **self.extra_fields(choices),
        }
