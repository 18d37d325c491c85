"""This module is also the work that the children do."""

import os
import time
from contextlib import closing

import psutil
import pytest

from backends.contract.errors import UnavailableError
from backends.isolation import watchdog
from backends.isolation.forker import ChildEndedError, Forker


def prepare(_):
    def answer(question):
        if question == "crash":
            os.abort()
        if question == "work":
            end = time.process_time() + 1.5
            while time.process_time() < end:
                pass
        return b"%d" % os.getpid()

    return answer


@pytest.fixture
def forker(monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_SECONDS", 0.1)
    with closing(Forker("tests.backends.isolation.test_forker", dict, 1 << 30)) as forker:
        yield forker


def process_of(child):
    return psutil.Process(int(child.ask("pid", 5)))


@pytest.mark.parametrize("question", ["short", "x" * (8 << 20)], ids=["reading", "writing"])
def test_a_stopped_child_is_given_up(forker, question):
    child = forker.fork()
    process = process_of(child)
    process.suspend()
    with pytest.raises(UnavailableError, match="was killed"):
        child.ask(question, 5)
    assert not process.is_running()


def test_a_child_that_works_is_left_alone(forker):
    assert forker.fork().ask("work", 5)


def test_only_a_crash_is_blamed_on_the_question(forker):
    with pytest.raises(ChildEndedError):
        forker.fork().ask("crash", 5)
    child = forker.fork()
    process_of(child).kill()
    with pytest.raises(UnavailableError):
        child.ask("pid", 5)


def test_a_stopped_zygote_holds_up_neither_forking_nor_closing(forker):
    first = process_of(forker.fork()).parent()
    first.suspend()
    second = process_of(forker.fork()).parent()
    second.suspend()
    forker.close()
    assert not first.is_running()
    assert not second.is_running()
