import asyncio
import itertools

from backends.local import relay as relays
from backends.local.relay import EVENTS_PER_ITERATION, MOST_BEHIND, DeltaRelay


def run_steps(relay, inbox, steps, size, after_each=lambda posted: None):
    for step in range(steps):
        for number in range(step * size, (step + 1) * size):
            relay.post(inbox, number)
        relay.end_step()
        after_each((step + 1) * size)


async def test_steps_arrive_in_order_and_a_few_events_a_turn():
    relay, inbox, counts = DeltaRelay(), asyncio.Queue(), [0]
    relay.loop = asyncio.get_running_loop()
    run_steps(relay, inbox, 5, 100)
    while counts[-1] < 500:
        await asyncio.sleep(0)
        counts.append(inbox.qsize())
    assert max(b - a for a, b in itertools.pairwise(counts)) == EVENTS_PER_ITERATION
    assert [inbox.get_nowait() for _ in range(500)] == list(range(500))


async def test_an_engine_that_outruns_the_loop_rests(monkeypatch):
    monkeypatch.setattr(relays, "LONGEST_REST_SECONDS", 60)
    relay, inbox, leads = DeltaRelay(), asyncio.Queue(), []
    relay.loop = asyncio.get_running_loop()

    def note_lead(posted):
        leads.append(posted - inbox.qsize())

    await asyncio.to_thread(run_steps, relay, inbox, 20, 2000, note_lead)
    # One event may be on its way from the backlog to the inbox.
    assert max(leads) <= MOST_BEHIND + 1


def test_a_loop_that_ends_mid_delivery_holds_up_neither_the_engine_nor_the_next_loop(monkeypatch):
    monkeypatch.setattr(relays, "LONGEST_REST_SECONDS", 0.01)
    relay, abandoned = DeltaRelay(), asyncio.Queue()

    async def first_event(inbox, size):
        relay.loop = asyncio.get_running_loop()
        run_steps(relay, inbox, 1, size)
        return await asyncio.wait_for(inbox.get(), 60)

    asyncio.run(first_event(abandoned, 2 * MOST_BEHIND))
    run_steps(relay, abandoned, 3, MOST_BEHIND)
    assert asyncio.run(first_event(asyncio.Queue(), 1)) == 0
