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
from tests.support.runs import Recorder

SAMPLINGS = (
    SamplingParams(temperature=0),
    SamplingParams(temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.1),
    SamplingParams(temperature=1.3, min_p=0.02, frequency_penalty=0.3, logit_bias={7: 1.5}),
)
# Long enough for each form of the matmul, and for every window to slide.
PROMPTS = [[3 + (n * n * 31 + n * length) % 330 for n in range(length)] for length in (75, 20, 3)]


def hashes_of(settings, instruction_set=None):
    """Of the results, and of the blocks and states that a cache on disk would hold."""
    options = LocalOptions(
        **settings, skip_tokenizer_init=True, instruction_set=instruction_set, threads=1
    )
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
    vectors = [context.pooled.tolist() for _, context in results if source.retrieval]
    assert all(token[0] >= 0 for token in tokens), "the logits are not finite"
    return {
        "results": sha256(json.dumps([tokens, vectors], allow_nan=False).encode()).hexdigest()[:16],
        "cache": sha256(b"".join(cached)).hexdigest()[:16],
    }


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    hashes = {name: hashes_of(settings) for name, settings in cases.items()}
    print(json.dumps({"instruction_set": choose_isa(None).name, "hashes": hashes}, indent=1))
