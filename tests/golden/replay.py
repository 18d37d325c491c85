"""Hashes what the golden models compute. It needs no torch, so it runs under emulation too:

python -m tests.golden.replay CASES.json
"""

import contextlib
import json
import sys
from dataclasses import astuple
from hashlib import sha256
from pathlib import Path

from backends.contract.sampling import SamplingParams
from backends.cpu.loading import choose_isa, load_on_cpu
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.sequence_context import SequenceContext
from scheduler.cache.hashing import hash_full_blocks
from scheduler.policy import Scheduler
from scheduler.sequence import Sequence
from tests.golden.pictures import prompt_about
from tests.golden.sound import hear
from tests.support.runs import Recorder, run_to_end

SAMPLINGS = (
    SamplingParams(temperature=0),
    SamplingParams(temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.1),
    SamplingParams(temperature=1.3, min_p=0.02, frequency_penalty=0.3, logit_bias={7: 1.5}),
)
# Long enough for each form of the matmul, and for every window to slide.
PROMPTS = [[3 + (n * n * 31 + n * length) % 330 for n in range(length)] for length in (75, 20, 3)]


def options_of(settings, instruction_set):
    return LocalOptions(
        **settings, skip_tokenizer_init=True, instruction_set=instruction_set, threads=1
    )


def digest_of(value):
    return sha256(json.dumps(value, allow_nan=False).encode()).hexdigest()[:16]


def hashes_of(case, instruction_set=None):
    settings = dict(case)
    if "picture" in settings:
        picture = settings.pop("picture")
        return picture_hashes(options_of(settings, instruction_set), picture)
    if settings.pop("sound", False):
        return sound_hashes(options_of(settings, instruction_set))
    return text_hashes(options_of(settings, instruction_set))


def sound_hashes(options):
    """Of the tokens, logprobs and times, and of the encoder's keys and values."""
    outputs, replies, ticks = hear(open_source(options), options)
    tokens = [astuple(token) for reply in replies for token in reply.tokens]
    assert all(token[0] >= 0 for token in tokens), "the logits are not finite"
    features = b"".join(rows.tobytes() for rows in outputs.values())
    return {"results": digest_of([tokens, ticks]), "features": sha256(features).hexdigest()[:16]}


def picture_hashes(options, picture):
    """Of a greedy reply's tokens and logprobs, and of the tower's features."""
    source = open_source(options)
    prompt, media = prompt_about(source, options, **picture)
    loaded = load_on_cpu(source.decoder, options)
    context = SequenceContext(
        SamplingParams(temperature=0, max_tokens=8), 0, logprobs=5, media=media
    )
    with contextlib.closing(loaded.runner):
        [reply] = run_to_end(loaded, [(prompt, context)])
    assert all(token.id >= 0 for token in reply.tokens), "the logits are not finite"
    features = b"".join(tile.values.tobytes() for tile in media.features)
    return {
        "results": digest_of([astuple(token) for token in reply.tokens]),
        "features": sha256(features).hexdigest()[:16],
    }


def text_hashes(options):
    """Of the results, and of the blocks and states that a cache on disk would hold."""
    source = open_source(options)
    loaded = load_on_cpu(source.decoder, options)
    scheduler, results = Scheduler(loaded.sizes.scheduler, release=loaded.runner.release), []
    for number, (prompt, params) in enumerate(zip(PROMPTS, SAMPLINGS, strict=True)):
        context = SequenceContext(params, key=number, logprobs=5, prompt_logprobs=5)
        count, score_from = (0, None) if source.retrieval else (12 + 6 * number, 1)
        results.append((transcript := Recorder(), context))
        scheduler.add(Sequence(prompt, count, transcript, context=context, score_from=score_from))
    with contextlib.closing(loaded.runner):
        while step := scheduler.schedule():
            scheduler.commit(loaded.runner.execute(step))
        # A block of the longest prompt at whose end a recurrent state is kept too.
        digest, pools = (
            hash_full_blocks(Sequence(PROMPTS[0], 0, None), 16)[2],
            scheduler.cache.pools,
        )
        parts = pools if loaded.sizes.scheduler.enable_prefix_caching else {}
        cached = [digest + bytes(loaded.regions[each][pools[each].find(digest)]) for each in parts]
    tokens = [astuple(token) for each, _ in results for token in each.prompt_scores + each.tokens]
    vectors = [each.pooled.tolist() for each, _ in results if source.retrieval]
    assert all(token[0] >= 0 for token in tokens), "the logits are not finite"
    return {
        "results": digest_of([tokens, vectors]),
        "cache": sha256(b"".join(cached)).hexdigest()[:16],
    }


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    hashes = {name: hashes_of(settings) for name, settings in cases.items()}
    print(json.dumps({"instruction_set": choose_isa(None).name, "hashes": hashes}, indent=1))
