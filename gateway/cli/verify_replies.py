"""Checks a file of saved replies against its requests, on a server that has no socket."""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import orjson
import typer
from tqdm import tqdm

from backends.contract.errors import StartupError
from gateway.batches.rows import URLS, Row, lines_of, read_rows
from gateway.batches.verifying import Outcome, Verdict, verify
from gateway.cli.batch.job import for_a_job
from gateway.config.schema import Config
from gateway.http.documents import Json
from gateway.server.gateway import Gateway

# One reply's draft nearly fills a step, and no step has drafts while a prompt is computed.
_AT_ONCE = 2
_LONGEST_REPLY = 1 << 30


class _Saved(NamedTuple):
    line: int
    custom_id: str | None = None
    body: Json | None = None
    is_error: bool = False


def verify_file(config: Config, requests: Path, replies: Path) -> Counter[Outcome]:
    """Print a line for each reply that is not true, and count the outcomes."""
    config = for_a_job(config)
    rows = read_rows(requests, "", URLS, config.limits)
    by_id = {row.custom_id: row for row in rows if not row.fault}
    missing = dict(by_id)
    total = errors = 0
    for saved in _saved_rows(replies):
        missing.pop(saved.custom_id, None)
        if saved.is_error:
            errors += 1
        else:
            total += 1
    if not total:
        raise StartupError(f"{replies} has no replies")

    outcomes = asyncio.run(_verify_all(config, by_id, replies, total))
    if errors:
        typer.echo(f"Rows that hold only an error, and are passed over: {errors}.")
    if first := next(iter(missing.values()), None):
        outcomes[Outcome.UNCHECKED] += len(missing)
        typer.echo(
            f"Requests with neither a reply nor an error: {len(missing)}, first "
            f"{first.custom_id!r:.100}. Append any file of errors to the replies."
        )
    return outcomes


def _saved_rows(path: Path) -> Iterator[_Saved]:
    for number, line in lines_of(path, _LONGEST_REPLY):
        try:
            result = orjson.loads(line)
            response = result.get("response") or {}
            if result.get("error") and response.get("status_code") != 200:
                yield _Saved(number, str(result["custom_id"]), is_error=True)
            else:
                yield _Saved(number, str(result["custom_id"]), dict(response["body"]))
        except (ValueError, LookupError, TypeError, AttributeError):
            yield _Saved(number)


async def _verify_all(
    config: Config, rows: Mapping[str | None, Row], replies: Path, total: int
) -> Counter[Outcome]:
    outcomes = Counter[Outcome]()
    running: deque[tuple[_Saved, asyncio.Task[Verdict]]] = deque()
    first_lines: dict[str | None, int] = {}
    gateway = Gateway(config)

    async def report_oldest() -> None:
        saved, task = running.popleft()
        verdict = await task
        first_line = first_lines.setdefault(saved.custom_id, saved.line)
        if verdict.outcome is Outcome.TRUE and first_line != saved.line:
            verdict = Verdict(Outcome.UNCHECKED, f"line {first_line} answers the same request")
        outcomes[verdict.outcome] += 1
        bar.update()
        if verdict.outcome is not Outcome.TRUE:
            word = "false" if verdict.outcome is Outcome.FALSE else "not checked"
            bar.write(f"line {saved.line}, {saved.custom_id!r:.100}: {word}: {verdict.cause}")

    try:
        await gateway.load()
        with tqdm(total=total, unit="reply") as bar:
            for saved in _saved_rows(replies):
                if saved.is_error:
                    continue
                running.append((saved, asyncio.create_task(_verify_one(gateway, rows, saved))))
                if len(running) == _AT_ONCE:
                    await report_oldest()
            while running:
                await report_oldest()
    finally:
        for _, task in running:
            task.cancel()
        await gateway.close()
    return outcomes


async def _verify_one(gateway: Gateway, rows: Mapping[str | None, Row], saved: _Saved) -> Verdict:
    if saved.body is None:
        return Verdict(Outcome.UNCHECKED, "it is no row of a batch's output")
    row = rows.get(saved.custom_id)
    if row is None:
        return Verdict(Outcome.UNCHECKED, "no valid request has this custom_id")
    try:
        return await verify(gateway.service, gateway.dialects.endpoints[row.url], row, saved.body)
    except RecursionError:
        # One such row must not hide the verdicts on the others.
        return Verdict(Outcome.UNCHECKED, "it is nested too deeply")
