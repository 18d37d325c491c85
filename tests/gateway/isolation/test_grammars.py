"""A grammar can crash, or work for ever, and harm only its own request."""

import psutil
import pytest

from tests.support import hostile
from tests.support.hostile import constrained
from tests.support.server import TEXT, wait_until


def grammar_processes(server):
    zygotes = psutil.Process(server.process.pid).children()
    return {child for zygote in zygotes for child in zygote.children()}


def status_of(process):
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


def has_ended(process):
    return status_of(process) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def answers(server):
    text = server.post(TEXT, **constrained(regex="[a-x]{2}"))["choices"][0]["text"]
    return len(text) == 2


@pytest.mark.parametrize("form", hostile.DEEP_GRAMMARS)
def test_a_deep_grammar_works_or_is_refused(shared, form):
    assert shared("a").send(TEXT, **hostile.DEEP_GRAMMARS[form]).status_code in (200, 400)
    assert answers(shared("b"))


def test_a_choice_of_thousands_works(shared):
    choices = ["", *(f"Product {number}" for number in range(10_000))]
    reply = shared("a").post(TEXT, **constrained(choice=choices) | {"max_tokens": 20, "n": 4})
    assert {each["text"] for each in reply["choices"]} <= set(choices)


def test_a_limit_met_in_mid_reply_is_the_clients_error_and_opens_no_breaker(shared):
    rules = " | ".join(f'"a{number}" "b"' for number in range(3000))
    body = constrained(grammar=f'start: /[x-z]/ " " ({rules})') | {"max_tokens": 9}
    for _ in range(7):
        assert "cannot be enforced" in shared("a", "pair").refusal(TEXT, **body)["message"]
    assert shared("a").metric("tidemill_breaker_open") == 0
    assert answers(shared("b", "pair"))


@pytest.mark.parametrize("costly", [hostile.SLOW_TO_COMPILE, hostile.SLOW_TO_FOLLOW])
def test_others_go_on_while_a_grammars_process_stands_still(shared, costly):
    assert answers(shared("b"))
    before = grammar_processes(shared("a"))
    with shared("a").open_socket(TEXT, **costly | {"max_tokens": 999}):
        [process] = wait_until(lambda: grammar_processes(shared("a")) - before)
        wait_until(lambda: process.cpu_times().user > 0.2)
        process.suspend()
        for key in "ab":
            assert answers(shared(key))
            assert shared(key).complete(max_tokens=50, ignore_eos=True)["finish_reason"] == "length"
        process.resume()
    shared("a").wait_until_idle()
    if costly is hostile.SLOW_TO_COMPILE:
        wait_until(lambda: not process.is_running())


def test_a_grammars_process_can_die_at_any_time(shared):
    before, body = grammar_processes(shared("a")), constrained(regex="[k-p]{9000}")
    headers = shared("a").headers
    endless = body | {"max_tokens": 9000, "stream": True}
    with shared("a").http.stream("POST", TEXT, json=endless, headers=headers) as response:
        next(lines := response.iter_lines())
        [process] = grammar_processes(shared("a")) - before
        process.parent().kill()
        process.kill()
        assert "a worker process was killed" in "".join(lines)
    assert shared("a").post(TEXT, **body)["choices"][0]["text"]
    assert answers(shared("b"))


@pytest.mark.parametrize("halt", ["kill", "suspend"])
@pytest.mark.parametrize("with_zygote", [False, True])
def test_an_idle_process_that_is_lost_is_replaced(shared, halt, with_zygote):
    server = shared("a")
    before = grammar_processes(server)
    body = constrained(regex=f"[a-f]{{4}}{halt}{with_zygote}")
    server.post(TEXT, **body)
    [process] = grammar_processes(server) - before
    for each in [process.parent(), process] if with_zygote else [process]:
        getattr(each, halt)()
    wait_until(lambda: has_ended(process) or status_of(process) == psutil.STATUS_STOPPED)
    assert server.post(TEXT, **body)["choices"][0]["text"]
    wait_until(lambda: has_ended(process))


def test_sitting_steps_out_changes_no_bit(shared):
    body = constrained(regex="[a-z ]{200}") | {"max_tokens": 40, "logprobs": 2, "n": 3}
    alone = shared("b").post(TEXT, **body)["choices"]
    with (
        shared("a").open_socket(TEXT, **hostile.SLOW_TO_FOLLOW),
        shared("a").open_socket(TEXT, **hostile.MANY_CHOICES),
    ):
        assert shared("b").post(TEXT, **body)["choices"] == alone
    shared("a").wait_until_idle()
