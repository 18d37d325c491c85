"""Fifty questions against one prompt as long: python -m benchmarks.decisions MODEL [--compare]

With --compare, it reports how far the answers are from those of transformers, and times nothing.
"""

import argparse
import random
import time
from statistics import median

from tests.support.decisions import QUESTIONS, TICKET, largest_difference, reference_pipeline
from tidemill import Engine

INPUT_TOKENS = 1000
# Each of these words is one token.
WORDS = "sea mill wheel tide water grain flour gate pond river stone boat wind rain bread".split()  # noqa: SIM905
OPENINGS = "Does it mention", "Is there", "Would you expect", "Can one find", "Has anyone seen"
FIFTY = {
    f"{opening} {word}": {"type": "noul", "instructions": f"{opening} a {word}?"}
    for word in WORDS[:10]
    for opening in OPENINGS
}
OTHER_STATES = "Win a free cruise! Click here.", {"subject": "Crash", "body": "The app won't open."}


def timed(engine, work):
    """Return a result, its seconds, and the tokens that were computed for it."""
    model = engine._current().model
    before = model.stats().computed_tokens
    started = time.perf_counter()
    result = work()
    return result, time.perf_counter() - started, model.stats().computed_tokens - before


def time_round(engine, number):
    draw = random.Random(number)
    # Each round's input ends at another place in its last block.
    state = " ".join(draw.choices(WORDS, k=INPUT_TOKENS + 5 * number))
    result, asking, computed = timed(engine, lambda: engine.decide(state, FIFTY, progress=False))
    distinct = result["usage"]["input_tokens"]
    ids = draw.choices(range(100, 10000), k=distinct)
    one_token = {"max_new_tokens": 1}
    _, reading, _ = timed(engine, lambda: engine.generate(None, one_token, input_ids=ids))
    print(
        f"{distinct} distinct tokens, {computed} computed: {asking:.2f} s for the questions, "
        f"{reading:.2f} s for one prompt, ratio {asking / reading:.2f}"
    )
    return asking / reading


def compare(model):
    states = TICKET, *OTHER_STATES
    with Engine(model, max_model_len=512) as engine:
        ours = [engine.decide(state, QUESTIONS, progress=False)["answers"] for state in states]
    reference = reference_pipeline(model)
    for state, answers in zip(states, ours, strict=True):
        difference = largest_difference(
            answers, reference({"state": state, "questions": QUESTIONS})
        )
        print(f"{state}\n  {answers}\n  largest difference from transformers: {difference:.5f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--compare", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.compare:
        compare(arguments.model)
        return
    with Engine(arguments.model, max_model_len=4096) as engine:
        ratios = [time_round(engine, number) for number in range(arguments.rounds)]
    print(f"median ratio {median(ratios):.2f}")


if __name__ == "__main__":
    main()
