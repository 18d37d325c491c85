import pytest

from backends.contract.errors import StartupError
from backends.contract.memory import MemoryPlan, ModelPart
from backends.runtime import ledger
from backends.runtime.ledger import LEDGER, Ledger
from tests.support.local import load

GIB = 1 << 30


def test_a_cache_that_is_still_untouched_is_not_free_to_the_next_model(tiny, monkeypatch):
    held_by_others = ledger.available_memory() - LEDGER.free()
    monkeypatch.setattr(ledger, "available_memory", lambda: held_by_others + 3 * GIB)
    with load(tiny, kv_cache_memory="2GiB"), pytest.raises(StartupError, match="is available"):
        load(tiny, kv_cache_memory="2GiB")
    with load(tiny, kv_cache_memory="2GiB"):
        assert LEDGER.free() < 1.5 * GIB


@pytest.mark.parametrize(("weights", "staying"), [(1, 3), (3, 2), (7, 0), (10, 3)])
def test_only_as_many_make_way_as_it_takes_and_none_in_vain(weights, staying):
    account, guests = Ledger(), [object() for _ in range(3)]
    account.limit = 9
    for guest in guests:
        account.book(guest, 2, lambda: 0)
    cache = ModelPart("KV cache", 1, account, can_shrink=True)
    plan = MemoryPlan((ModelPart("weights", weights, account), cache))
    while guests and plan.shortages():
        account.release(guests.pop())
    assert len(guests) == staying
