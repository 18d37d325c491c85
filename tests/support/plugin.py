"""A backend kind as another package would write it, which also injects faults on request."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

import tidemill


@dataclass(frozen=True)
class ParrotOptions:
    pause: float = 0.0
    loads_when_present: str | None = None


class Parrot(tidemill.Backend):
    """Repeats the prompt word by word, and breaks at the word `crash`. At `ring` it makes a call,
    and at `ring...` half of one."""

    Options = ParrotOptions

    def load(self):
        while (gate := self.options.loads_when_present) and not Path(gate).exists():
            time.sleep(0.02)

    @contextlib.asynccontextmanager
    async def generate(self, request):
        [prompt] = request.prompts
        text = prompt.messages[-1]["content"] if isinstance(prompt, tidemill.Chat) else prompt
        async with contextlib.aclosing(self._repeat(text.split())) as deltas:
            yield deltas

    async def _repeat(self, words):
        for word in words:
            await asyncio.sleep(self.options.pause)
            if word == "crash":
                raise RuntimeError("the parrot fell off its perch")
            if word.startswith("ring"):
                yield tidemill.Delta(tool_calls=[tidemill.ToolCall(0, "c", "ring", '{"times":\n')])
                if word != "ring":
                    yield tidemill.Delta(finish_reason="length")
                    return
                yield tidemill.Delta(tool_calls=[tidemill.ToolCall(0, arguments=f"{10**20}}}")])
                continue
            yield tidemill.Delta(text=word + " ")
        yield tidemill.Delta(finish_reason="stop", usage=tidemill.Usage(len(words), len(words)))


def install_parrot(folder):
    """Lay the package out as pip would, and return the environment that finds it."""
    (folder / "parrot.py").write_text(Path(__file__).read_text())
    metadata = folder / "parrot-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: parrot\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[tidemill.backends]\nparrot = parrot:Parrot\n")
    paths = [str(folder), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
