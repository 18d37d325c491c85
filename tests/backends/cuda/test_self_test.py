import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def test_the_self_test_passes():
    from backends.devices.self_test import find_fault

    assert find_fault() is None


def test_the_self_test_finds_wrong_attention(monkeypatch):
    from backends.cuda.paged_attention import PagedAttention
    from backends.devices.self_test import find_fault

    attend = PagedAttention.attend
    monkeypatch.setattr(PagedAttention, "attend", lambda *given: attend(*given) * 0.8)
    assert "differ from the CPU's" in find_fault()
