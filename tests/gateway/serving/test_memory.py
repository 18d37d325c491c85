import pytest

from backends.contract.errors import OverloadedError
from gateway.config.schema import Limits
from gateway.serving.memory import RequestAllowance, RequestMemory

pytestmark = pytest.mark.in_process

MIB = 1 << 20


def holding(memory, tenant, size):
    (allowance := RequestAllowance(memory, Limits(), tenant)).hold(size)
    return allowance


def test_a_lone_request_may_pass_the_limit_and_a_second_may_not():
    memory = RequestMemory(10 * MIB)
    first = holding(memory, "", 11 * MIB)
    with pytest.raises(OverloadedError, match="other requests fill"):
        holding(memory, "", 2 * MIB)
    first.close()
    first.hold_scores(5)
    assert memory.total == 0


def test_small_requests_get_past_large_ones_but_not_without_end():
    memory = RequestMemory(8 * MIB)
    streaming = holding(memory, "", 8 * MIB)
    streaming.hold_scores(21)
    streaming.free_scores(21)
    for _ in range(2):
        holding(memory, "", MIB)
    with pytest.raises(OverloadedError):
        holding(memory, "", MIB)


def test_no_tenant_holds_more_than_is_free():
    memory = RequestMemory(12 * MIB)
    for _ in range(3):
        holding(memory, "a", 2 * MIB)
    with pytest.raises(OverloadedError, match="this key has its share"):
        holding(memory, "a", 2 * MIB)
    holding(memory, "b", 6 * MIB)
    assert memory.total == 12 * MIB
