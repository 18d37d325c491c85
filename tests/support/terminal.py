"""tidemill on a pseudo-terminal, with an emulator for its screen."""

import contextlib

import pexpect
import pyte

from tests.support.server import TIDEMILL, environment_with, wait_until

_SIZE = 200, 100


class Terminal:
    def __init__(self, *arguments, env=None):
        environment = environment_with({"TERM": "xterm", **(env or {})})
        self.child = pexpect.spawn(
            TIDEMILL,
            list(map(str, arguments)),
            env=environment,
            dimensions=_SIZE,
        )
        self._screen = pyte.Screen(*reversed(_SIZE))
        self._screen.write_process_input = self.type
        self._stream = pyte.ByteStream(self._screen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.close(force=True)

    def type(self, keys):
        self.child.send(keys)

    @property
    def text(self):
        with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
            self._stream.feed(self.child.read_nonblocking(1 << 16, 0.05))
        return "\n".join(map(str.rstrip, self._screen.display)).rstrip()

    def until(self, condition):
        """The screen, once it is as wanted."""
        return wait_until(lambda: condition(text := self.text) and text, 200)

    def prompted(self, count):
        return self.until(lambda text: text.count(">>>") == count and text.endswith(">>>"))

    def exit_status(self):
        self.child.expect(pexpect.EOF, 60)
        return self.child.wait()
