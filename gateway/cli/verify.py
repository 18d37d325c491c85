"""tidemill verify record, check and replies"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from backends.contract.errors import StartupError, one_line
from backends.contract.fingerprint import in_present_form
from backends.offline.verify.baseline import Baseline
from backends.offline.verify.corpus import read_corpus
from backends.runtime.options import LocalOptions
from gateway.cli.command import SettingsCommand
from gateway.cli.flags import given, with_setting_flags
from gateway.config.loading import load_config
from gateway.config.schema import ServingOptions

app = typer.Typer(help="Prove that results do not depend on load, settings or code changes.")

_model_flags = with_setting_flags(
    LocalOptions,
    only=(
        "device",
        "dtype",
        "threads",
        "quantization",
        "activation_bits",
        "instruction_set",
        "kv_cache_dtype",
        "tensor_parallel_size",
        "kv_cache_memory",
        "trust_remote_code",
    ),
)
_FALSE = 1
_NOT_CHECKED = 2
_ROW = "{:>11} {:>12} {:>7} {:>5} {:>9} {:>9} {:>9} {:>7}  {}"


@app.command()
@_model_flags
def record(
    model: str,
    out: Annotated[Path, typer.Option(help="Where to write the baseline.")],
    text: Annotated[Path | None, typer.Option(help="Plain text, JSONL or ShareGPT JSON.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="How many prompts.")] = 24,
    max_length: Annotated[int, typer.Option(min=2, help="Most tokens in a prompt.")] = 192,
    seed: Annotated[int, typer.Option(help="Chooses the prompts.")] = 0,
    **flags: Any,
) -> None:
    """Write a baseline of top-20 logprobs, one request at a time."""
    from backends.offline.verify import record as recorder

    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise StartupError(f"cannot write {out}: it must be a file in a writable folder")
    options = given(model=model, **flags)
    baseline = recorder.record(options, read_corpus(text), samples, max_length, seed)
    baseline.write(out)
    typer.echo(f"Wrote {len(baseline.samples)} samples to {out} ({baseline.fingerprint})")


@app.command()
@_model_flags
def check(
    file: Path,
    model: Annotated[str | None, typer.Option(help="Where the model is now.")] = None,
    **flags: Any,
) -> None:
    """Replay a baseline under many loads and settings. Any difference fails."""
    from backends.offline.verify import check as checker

    baseline = Baseline.read(file)
    reports = []
    headings = (
        "concurrency",
        "logits chunk",
        "budget",
        "cache",
        "compared",
        "largest",
        "mean",
        "changed",
    )
    typer.echo(_ROW.format(*headings, ""))
    for report in checker.check(baseline, given(model=model, **flags)):
        reports.append(report)
        row = _ROW.format(
            report.trial.concurrency,
            report.trial.logits_chunk,
            report.trial.budget,
            "warm" if report.trial.warm else "cold",
            len(report.differences),
            f"{report.largest:.3g}",
            f"{report.mean:.3g}",
            report.changed,
            "ok" if report.passed else "FAILED",
        )
        typer.echo(row)
    here = reports[0].fingerprint
    passed = all(report.passed for report in reports)
    # Version 0.1.0 wrote fingerprints in another form. That is only worth a word if the check
    # failed, since it rounded some rope frequencies differently.
    expected = in_present_form(baseline.fingerprint) if passed else baseline.fingerprint
    if here != expected:
        note = "Note" if passed else "Cause"
        typer.echo(f"{note}: the fingerprint was {baseline.fingerprint} and is now {here}.")
    if not any(report.differences for report in reports):
        typer.echo("Nothing was compared.")
    typer.echo("Every bit is the same." if passed else "The check failed.")
    raise typer.Exit(0 if passed else 1)


@app.command(cls=SettingsCommand)
@with_setting_flags(ServingOptions, only=("served_model_name", "lora_modules"))
@with_setting_flags(LocalOptions)
def replies(
    requests: Annotated[Path, typer.Option(help="Requests, as for run-batch.")],
    replies: Annotated[Path, typer.Option(help="Their replies, as run-batch writes them.")],
    model: Annotated[str | None, typer.Argument(help="As for tidemill serve.")] = None,
    config: Annotated[str | None, typer.Option(help="A TOML file that lists backends.")] = None,
    **flags: Any,
) -> None:
    """Check that a model wrote saved replies. Exits 1 if any is false, 2 if it cannot tell."""
    from gateway.batches.verifying import Outcome
    from gateway.cli.verify_replies import verify_file

    try:
        settings = load_config(given(model=model, config=config, **flags), os.environ)
        outcomes = verify_file(settings, requests, replies)
    except Exception as error:
        # Whatever went wrong, it must not pass for a false reply.
        typer.echo(f"tidemill: cannot check: {one_line(error)}", err=True)
        raise typer.Exit(_NOT_CHECKED) from error
    false = outcomes[Outcome.FALSE]
    unchecked = outcomes[Outcome.UNCHECKED]
    typer.echo(f"{outcomes[Outcome.TRUE]} true, {false} false, {unchecked} not checked.")
    if false or unchecked:
        raise typer.Exit(_FALSE if false else _NOT_CHECKED)
