"""The routes for classifiers and reward models. Keys and errors are as in OpenAI's API."""

from __future__ import annotations

from dataclasses import replace

from gateway.dialects.dialect import Endpoint
from gateway.dialects.openai.dialect import DIALECT as OPENAI
from gateway.dialects.pooling.classify import (
    ClassifyBody,
    PoolingBody,
    parse_classify,
    parse_pooling,
)
from gateway.dialects.pooling.score import ScoreBody, parse_score
from gateway.http.described import Operation

_CLASSIFY = Operation(
    "Retrieval",
    "For each input, its likeliest `label` and the `probs` of all.",
    body=ClassifyBody,
    example={"input": ["What a fine mill!", "The wheel is rotten."]},
    summary="Classify texts or a conversation, or give a reward model's score.",
)
_SCORE = Operation(
    "Retrieval",
    "A `score` for each pair, in order.",
    body=ScoreBody,
    example={"queries": "What turns a tide mill?", "documents": ["The wind.", "The ebbing sea."]},
    summary="Score pairs of texts with a reranker.",
)
_POOLING = Operation(
    "Retrieval",
    "For each input, its `data`: a vector, or a row for each of its `tokens`.",
    body=PoolingBody,
    example={"input": ["A tide mill", "A windmill"]},
    summary="Give whatever a model makes of texts, such as a label for each token.",
)
_CLASSIFYING = Endpoint("/classify", "classify", _CLASSIFY, parse_classify, can_stream=False)
_SCORING = Endpoint("/v1/score", "score", _SCORE, parse_score, can_stream=False)

DIALECT = replace(
    OPENAI,
    endpoints=[
        _CLASSIFYING,
        _CLASSIFYING.also_at("/v1/classify"),
        _SCORING,
        _SCORING.also_at("/score"),
        Endpoint("/pooling", "pooling", _POOLING, parse_pooling, can_stream=False),
    ],
    routes=[],
)
