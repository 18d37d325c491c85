"""Makes a baseline, one request at a time and with no cache."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from backends.contract.errors import StartupError
from backends.local.model import LocalModel, load_model
from backends.offline.batch import run_batch
from backends.offline.verify.baseline import Baseline, Outcome, Sample
from backends.runtime.options import LocalOptions

NEW_TOKENS = 8
# The options that results may depend on; a check takes them from the baseline.
_KEPT_OPTIONS = (
    "model",
    "revision",
    "device",
    "dtype",
    "quantization",
    "activation_bits",
    "kv_cache_dtype",
    "tensor_parallel_size",
)


def record(
    options: Mapping[str, Any], texts: list[str], count: int, max_length: int, seed: int
) -> Baseline:
    """Draw `count` prompts from the texts, and record what the model makes of each."""
    alone = LocalOptions(**{**options, "enable_prefix_caching": False, "max_num_seqs": 1})
    with closing(load_model(alone)) as model:
        room = min(max_length, model.loaded.sizes.context_length - NEW_TOKENS)
        samples = list(_draw(model, texts, count, room, random.Random(seed)))
        outcomes = []
        for sample in tqdm(samples, desc="Recording", disable=None):
            [[choice]] = run_batch(model, [sample.request()])
            outcomes.append(Outcome.of(choice))
        fingerprint = model.info.fingerprint or ""
    kept = {name: options[name] for name in _KEPT_OPTIONS if name in options}
    path = Path(kept["model"]).expanduser()
    if path.exists():
        kept["model"] = str(path.absolute())
    return Baseline(kept, fingerprint, samples, outcomes)


def _draw(
    model: LocalModel, texts: list[str], count: int, max_length: int, rng: random.Random
) -> Iterator[Sample]:
    assert model.tokenizer is not None
    chosen = rng.sample(texts, min(len(texts), 4 * count))
    encoded = (model.tokenizer.encode(text, add_special_tokens=False) for text in chosen)
    documents = [ids for ids in encoded if len(ids) > 1]
    if max_length < 2 or not documents:
        raise StartupError("nothing to score: a sample needs at least two tokens")
    for index in range(count):
        ids = documents[index % len(documents)]
        length = rng.randint(2, min(max_length, len(ids)))
        first = rng.randint(0, len(ids) - length)
        prompt = ids[first : first + length]
        score_from = rng.randrange(1, length)
        yield Sample(prompt, score_from, seed=rng.getrandbits(32), new_tokens=NEW_TOKENS)
