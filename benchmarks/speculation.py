"""Editing a passage, with and without drafts: python -m benchmarks.speculation MODEL [FLAGS]"""

import sys
import time

from tests.support.server import CHAT, Server

PASSAGE = """\
The mill stood at the head of the creek, were the water was shallow enough to dam. Twice a day \
the tide filled its pond, and twice a day the miller opened the sluice and let the wheel turn. \
He kept a book of the hours, because they moved with the moon, and his neighbours learned to \
bring there grain when the book said so. In winter the ice could stop the gates for a week. In \
summer the weed grew over the grating, and his daughter raked it clear before school. When the \
steam mill opened in the town, it's flour was cheaper and whiter, and the carts stopped coming. \
The pond is a nature reserve now, and the wheel is turned for visitors on Sundays."""
REQUEST = "Fix the spelling mistakes in this passage, and reply with the whole passage.\n\n"


def edit(*arguments):
    """Start a server. Return the seconds that it takes to edit the passage, and its reply."""
    with Server(*arguments) as server:
        messages = [{"role": "user", "content": REQUEST + PASSAGE}]
        started = time.perf_counter()
        reply = server.post(CHAT, messages=messages, temperature=0, max_tokens=300, logprobs=True)
        return time.perf_counter() - started, reply


if __name__ == "__main__":
    slow, plain = edit(sys.argv[1], "--no-speculation")
    fast, drafted = edit(*sys.argv[1:])
    assert plain["choices"] == drafted["choices"], "drafting changed the reply"
    tokens = plain["usage"]["completion_tokens"]
    print(f"{tokens} tokens: {slow:.1f} s without, {fast:.1f} s with: ratio {slow / fast:.2f}")
