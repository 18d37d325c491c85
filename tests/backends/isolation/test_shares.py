import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from backends.contract.errors import OverloadedError
from backends.isolation.budget import Budget
from backends.isolation.shares import Places, TenantPool


async def test_a_tenant_whose_work_hangs_leaves_threads_for_another():
    lane, release = TenantPool(2), threading.Event()
    hanging = [asyncio.create_task(lane.run("a", release.wait)) for _ in range(5)]
    await asyncio.sleep(0)
    try:
        assert await asyncio.wait_for(lane.run("b", lambda: "done"), 60) == "done"
    finally:
        release.set()
        await asyncio.gather(*hanging)


def test_a_tenant_takes_at_most_half_of_the_places():
    places = Places(4, "seats")
    with contextlib.ExitStack() as stack:
        for tenant in "aab":
            stack.enter_context(places.taken(tenant))
        with pytest.raises(OverloadedError, match="its share of the 4 seats"):
            stack.enter_context(places.taken("a"))
        stack.enter_context(places.taken("c"))
        with pytest.raises(OverloadedError, match="limit of 4 seats"):
            stack.enter_context(places.taken(""))


def test_a_small_user_passes_while_a_second_large_one_waits():
    budget, order = Budget(5, largest_share=4), []

    def use(amount):
        with budget.using(amount):
            order.append(amount)

    with ThreadPoolExecutor(2) as pool, budget.using(99):
        pool.submit(use, 4)
        pool.submit(use, 1).result(60)
        assert order == [1]
    assert order == [1, 4]
