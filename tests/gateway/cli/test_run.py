import subprocess

import pytest

from tests.support.server import CHAT, TIDEMILL, wait_until
from tests.support.terminal import Terminal

LEFT, UP, INTERRUPT, END_OF_INPUT = "\x1b[D", "\x1b[A", "\x03", "\x04"
QUESTION = "What is the capital of France?"


@pytest.mark.slow
def test_a_chat_in_a_terminal(smol):
    with Terminal("run", smol, "--temperature", 0) as terminal:
        assert "Loading" in terminal.prompted(1) or "Reading" in terminal.text
        terminal.type(f"What is the capital of Frnce?{LEFT * 4}a\r")
        _, first, _ = terminal.prompted(2).split(">>>")
        assert first.startswith(f" {QUESTION}\n")
        assert "Paris" in first
        terminal.type("And of Italy?\r")
        assert "Rome" in terminal.prompted(3)
        terminal.type("Write a very long story about a ferryman.\r")
        terminal.until(lambda text: len(text.partition("about a ferryman.")[2]) > 40)
        terminal.type(INTERRUPT)
        assert terminal.prompted(4).endswith("Stopped.\n\n>>>")
        terminal.type("/clear\r")
        terminal.prompted(5)
        terminal.type(UP * 4)
        terminal.until(lambda text: text.endswith(QUESTION))
        terminal.type("\r")
        assert terminal.prompted(6).split(">>>")[-2] == first
        terminal.type(END_OF_INPUT)
        assert terminal.exit_status() == 0


@pytest.mark.parametrize(
    ("words", "piped", "said"),
    [
        pytest.param([QUESTION], b"", QUESTION, marks=pytest.mark.slow),
        (["Sum", "up."], b"\xef\xbb\xbfTides\r\nturn.\r\n", "Tides\nturn.\n\nSum up."),
    ],
)
def test_a_prompt_or_a_pipe_is_answered_once(smol, server, words, piped, said):
    command = [TIDEMILL, "run", smol, *words, "--seed", "3", "--max-tokens", "20"]
    done = subprocess.run(command, input=piped, capture_output=True, check=True)
    served = server.post(CHAT, messages=[{"role": "user", "content": said}], seed=3, max_tokens=20)
    assert done.stdout.decode() == served["choices"][0]["message"]["content"] + "\n"


@pytest.mark.slow
def test_a_server_ends_with_its_terminal(tiny_chat):
    with Terminal("serve", tiny_chat, "--port", 0) as terminal:
        terminal.until(lambda text: "is ready" in text)
        terminal.child.ptyproc.fileobj.close()
        wait_until(lambda: not terminal.child.isalive())
