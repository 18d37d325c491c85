"""SGLang's route. It frames keys, errors and streams as OpenAI's API does."""

from __future__ import annotations

from dataclasses import replace

from gateway.dialects.dialect import Endpoint
from gateway.dialects.openai.dialect import DIALECT as OPENAI
from gateway.dialects.sglang.generate import GenerateBody, parse_generate
from gateway.http.described import Operation

_GENERATE = Operation(
    "Generation",
    "`text`, `output_ids` and `meta_info`; a list of these for a batch.",
    body=GenerateBody,
    example={"text": "A tide mill is", "sampling_params": {"max_new_tokens": 16}},
    summary="Generate and score, with SGLang's arguments and results.",
)

_ENDPOINT = Endpoint("/generate", "generate", _GENERATE, parse_generate, repeats_output=True)

DIALECT = replace(OPENAI, endpoints=[_ENDPOINT], routes=[])
