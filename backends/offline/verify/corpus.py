"""The texts that a baseline is made from."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError
from backends.text.files import read_text

_TEXT_KEYS = ("conversations", "messages", "text", "prompt", "content", "value")

BUILT_IN = """\
A tide mill stores the sea at high water and spends it at low water. The pond fills through a
gate that the flood pushes open and the ebb pulls shut. About three hours later the head is great
enough to turn the wheel, and the miller works until the returning tide drowns it. Because the
tides come some fifty minutes later each day, so does the work, by day or by night.

def running_mean(values: list[float], window: int = 3) -> list[float]:
    totals = [sum(values[i : i + window]) for i in range(len(values) - window + 1)]
    return [total / window for total in totals]

Question: A pond of 12,400 square metres drops 1.5 m in 5 hours. What is the mean flow?
Answer: 12,400 x 1.5 = 18,600 cubic metres, and 18,600 / 18,000 s is about 1.03 per second.

Die Mühle steht still, solange das Wasser steigt. Le meunier attend la marée basse.
潮が引くと水車が回り始める。 Вода уходит, и колесо вращается. 🌊⚙️🌾

{"station": "north quay", "readings": [{"time": "04:10", "height_m": 4.2}, {"time": "10:25",
"height_m": 0.6}], "spring_tide": true}

SELECT station, max(height_m) - min(height_m) AS range FROM readings GROUP BY station;

"Will it hold?" she asked, looking at the sluice. He knocked on the oak and listened. "It held
last winter," he said, "and last winter was worse." They carried the sacks upstairs all the same.
"""


def read_corpus(path: Path | None) -> list[str]:
    """Return the texts of a file: plain text, JSON lines, or a JSON list such as ShareGPT's."""
    if path is None:
        return [BUILT_IN]
    content = read_text(path)
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        lines = enumerate(content.split("\n"), 1)
        records = [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    elif suffix == ".json":
        parsed = _parse(content, str(path))
        records = parsed if isinstance(parsed, list) else [parsed]
    else:
        records = [content]
    texts = [text for text in map(_text_of, records) if text.strip()]
    if not texts:
        raise StartupError(f"{path} has no text; records need one of: {', '.join(_TEXT_KEYS)}")
    return texts


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise StartupError(f"{where} is not valid JSON: {error}") from error


def _text_of(record: Any) -> str:
    if isinstance(record, list):
        return "\n".join(map(_text_of, record))
    if isinstance(record, dict):
        lowered = {key.lower(): value for key, value in record.items()}
        for key in _TEXT_KEYS:
            if key in lowered:
                return _text_of(lowered[key])
    return record if isinstance(record, str) else ""
