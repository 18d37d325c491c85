"""The baseline file: JSON with a version. Floats are written so that they read back exactly."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError, one_line
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.text.files import read_text

FORMAT = "tidemill-verify"
VERSION = 1
# Part of the format.
_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Outcome:
    """The tokens and logprobs that one sample gave."""

    tokens: list[int]
    # For each scored prompt token and then each generated one: itself, then its alternatives.
    ids: list[list[int]]
    logprobs: list[list[float]]

    @staticmethod
    def of(choice: Delta) -> Outcome:
        prompt_tokens = choice.prompt.tokens if choice.prompt else ()
        tokens = [*prompt_tokens, *choice.tokens]
        rows = [[token, *token.top] for token in tokens if token.logprob is not None]
        ids = [[token.id for token in row] for row in rows]
        logprobs = [[token.logprob or 0.0 for token in row] for row in rows]
        return Outcome([token.id for token in choice.tokens], ids, logprobs)


@dataclass(frozen=True)
class Sample:
    """One prompt of a baseline, and how its reply is drawn."""

    prompt: list[int]
    score_from: int
    seed: int
    new_tokens: int

    def request(self, *, scored: bool = True, salt: str = "") -> GenerationRequest:
        # Every setting is spelled out, so that a model's defaults can change under a baseline.
        params = SamplingParams(
            temperature=1.0,
            top_p=0.95,
            top_k=-1,
            min_p=0.0,
            repetition_penalty=1.0,
            frequency_penalty=0.0,
            presence_penalty=0.0,
            typical_p=1.0,
            top_n_sigma=0.0,
            xtc_probability=0.0,
            dry_multiplier=0.0,
            seed=self.seed,
            max_tokens=self.new_tokens,
            ignore_eos=True,
        )
        top = _TOP_LOGPROBS if scored else None
        return GenerationRequest(
            [self.prompt],
            params,
            logprobs=top,
            prompt_logprobs=top,
            score_from=self.score_from,
            cache_salt=salt,
        )


@dataclass(frozen=True)
class Baseline:
    """Samples with their outcomes, and the options and fingerprint that gave those."""

    options: dict[str, Any]
    fingerprint: str
    samples: list[Sample]
    outcomes: list[Outcome]

    def write(self, path: Path) -> None:
        document = {"format": FORMAT, "version": VERSION, **asdict(self)}
        unfinished = path.with_name(path.name + ".part")
        try:
            unfinished.write_text(json.dumps(document, allow_nan=False))
            unfinished.replace(path)
        except OSError as error:
            raise StartupError(f"cannot write {path}: {error.strerror}") from error

    @staticmethod
    def read(path: Path) -> Baseline:
        try:
            document = json.loads(read_text(path))
            if (document["format"], document["version"]) != (FORMAT, VERSION):
                actual = f"{document['format']} version {document['version']}"
                raise StartupError(f"{path} is {actual}; this release reads {FORMAT} {VERSION}")
            pairs = list(zip(document["samples"], document["outcomes"], strict=True))
            return Baseline(
                {"model": document["options"]["model"], **document["options"]},
                document["fingerprint"],
                [Sample(**sample) for sample, _ in pairs],
                [Outcome(**outcome) for _, outcome in pairs],
            )
        except (ValueError, KeyError, TypeError) as error:
            cause = f"{type(error).__name__}: {one_line(error)}"
            raise StartupError(f"{path} is not a baseline ({cause})") from error
