from scheduler.shares import Shares


def take_all_allowed(shares, client_id, *, is_shared=True):
    while shares.allows(client_id, 1, is_shared=is_shared):
        shares.add(client_id, 1)
    return shares.held_by(client_id)


def test_each_client_gets_half_of_what_the_others_leave():
    shares = Shares(8)
    assert [take_all_allowed(shares, client_id) for client_id in "abcde"] == [4, 2, 1, 1, 0]
    assert shares.free == 0


def test_a_lone_client_may_hold_all():
    assert take_all_allowed(Shares(8), "a", is_shared=False) == 8


def test_a_share_grows_when_others_give_back():
    shares = Shares(8)
    shares.add("a", 4)
    assert take_all_allowed(shares, "b") == 2
    shares.add("a", -4)
    assert take_all_allowed(shares, "b") == 4
