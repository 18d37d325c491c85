"""tidemill transcribe"""

from __future__ import annotations

import json
import logging
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from backends.contract.errors import StartupError
from backends.contract.output import Delta, join_deltas
from backends.contract.request import GenerationRequest
from backends.contract.sampling import SamplingParams
from backends.contract.settings import check_choice
from backends.contract.speech import Transcription
from backends.contract.speech_formats import FORMATS, TEXT_FORMATS, as_text, as_verbose_json
from backends.runtime.options import LocalOptions
from backends.vision.limits import MediaLimits
from gateway.cli.flags import given, with_setting_flags

_SETTINGS = (
    "revision",
    "download",
    "quantization",
    "dtype",
    "threads",
    "instruction_set",
    "kv_cache_dtype",
)
# The file is the user's own, so a server's limit does not apply.
_LIMITS = MediaLimits(audio_seconds=24 * 3600)
_FORMAT_OF_ENDING = {".srt": "srt", ".vtt": "vtt", ".json": "verbose_json"}


@with_setting_flags(LocalOptions, only=_SETTINGS)
def transcribe(
    model: Annotated[str, typer.Argument(help="A speech model, such as openai/whisper-small.")],
    file: Annotated[str, typer.Argument(help="A recording, or - for standard input.")],
    out: Annotated[Path | None, typer.Option(help="A new file. Default: standard output.")] = None,
    response_format: Annotated[
        str | None,
        typer.Option("--format", help=f"{', '.join(FORMATS)}. Default: by --out, or text."),
    ] = None,
    language: Annotated[str | None, typer.Option(help="Such as en. Default: detected.")] = None,
    prompt: Annotated[str, typer.Option(help="Text that guides spelling and style.")] = "",
    translate: Annotated[bool, typer.Option("--translate", help="Write English.")] = False,
    words: Annotated[bool, typer.Option("--words", help="Time each word, in JSON.")] = False,
    temperature: Annotated[float, typer.Option(help="With 0, it rises only if needed.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes a temperature repeat.")] = None,
    **flags: Any,
) -> None:
    """Write down what is said in a recording."""
    from backends.local.model import load_model
    from backends.offline import transcribing

    check_choice("--format", response_format, FORMATS)
    chosen = (response_format or _usual_format(out, words=words)).lower()
    if words and chosen != "verbose_json":
        raise StartupError("--words needs the format verbose_json")
    if out:
        _check_is_new(out)
    transcription = Transcription(
        sys.stdin.buffer.read() if file == "-" else transcribing.audio_file(file),
        translates=translate,
        languages=(language,) if language else (),
        needs_words=words,
    )
    sampling = SamplingParams(temperature=temperature, seed=seed)
    request = GenerationRequest([prompt], sampling, transcription=transcription)

    is_watched = sys.stderr.isatty()
    if not is_watched:
        logging.getLogger("tidemill").setLevel(logging.WARNING)
    options = LocalOptions(model, task="transcribe", media=_LIMITS, **given(**flags))
    with closing(load_model(options)) as loaded:
        result = join_deltas(list(transcribing.transcribe(loaded, request, progress=is_watched)))
    _write(_formatted(result, chosen, words=words).encode(), out)


def _usual_format(out: Path | None, *, words: bool) -> str:
    otherwise = "verbose_json" if words else "text"
    return _FORMAT_OF_ENDING.get(out.suffix.lower(), otherwise) if out else otherwise


def _check_is_new(out: Path) -> None:
    """Refuse now what would otherwise fail after the work."""
    if out.exists():
        raise StartupError(f"{out} exists; remove it, or name another file")
    _write(b"", out)
    out.unlink()


def _formatted(result: Delta, response_format: str, *, words: bool) -> str:
    if response_format in TEXT_FORMATS:
        return as_text(result, response_format)
    is_verbose = response_format == "verbose_json"
    document = as_verbose_json(result, with_words=words) if is_verbose else {"text": result.text}
    return json.dumps(document, ensure_ascii=False) + "\n"


def _write(content: bytes, out: Path | None) -> None:
    if out is None:
        sys.stdout.buffer.write(content)
        return
    try:
        out.write_bytes(content)
    except OSError as error:
        raise StartupError(f"cannot write {out}: {error.strerror}") from error
