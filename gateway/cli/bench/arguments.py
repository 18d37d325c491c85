"""tidemill bench"""

from __future__ import annotations

import secrets
from pathlib import Path
from typing import Annotated

from typer import Option

from backends.contract.errors import StartupError
from gateway.cli.bench import options
from gateway.cli.bench.workload import Endpoint, Workload


def bench(
    url: Annotated[str, Option(help="The server, such as http://localhost:8000.")],
    api_key: Annotated[
        str | None, Option(envvar="TIDEMILL_BENCH_API_KEY", help="Sent as a bearer token.")
    ] = None,
    model: Annotated[str | None, Option(help="Needed if the server lists several.")] = None,
    endpoint: Annotated[Endpoint, Option(help="The API to call.")] = "chat",
    concurrency: Annotated[
        str | None, Option(help="Numbers of clients to try. Default without --rate: 1,4,16.")
    ] = None,
    rate: Annotated[
        str | None, Option(help="Arrival rates to try, in requests a second, such as 0.5,1,2.")
    ] = None,
    requests: Annotated[
        int | None,
        Option(min=1, help="For each load. Default: 4 a client or 20 s of arrivals; at least 16."),
    ] = None,
    prompt_words: Annotated[int, Option(min=1, help="Random words, about a token each.")] = 128,
    shared_words: Annotated[int, Option(min=0, help="Words that all prompts start with.")] = 0,
    max_tokens: Annotated[int, Option(min=1, help="The length of each reply.")] = 64,
    ignore_eos: Annotated[bool, Option(help="Ask for full-length replies.")] = True,
    extra_body: Annotated[
        str | None, Option(help="A JSON object of request fields to set; null removes one.")
    ] = None,
    seed: Annotated[
        int | None,
        Option(min=0, max=2**63 - 1, help="Fixes prompts and arrivals. Default: a fresh one."),
    ] = None,
    timeout: Annotated[float, Option(help="Seconds that one request may take.")] = 600,
    json: Annotated[Path | None, Option(help="Write all figures here; - prints them.")] = None,
    plot: Annotated[
        Path | None, Option(help="Plot throughput against latency to a PNG, SVG or PDF file.")
    ] = None,
) -> None:
    """Measure the throughput and latency of any OpenAI-compatible server."""
    from gateway.cli.bench.command import STANDARD_OUTPUT, run_bench
    from gateway.cli.bench.target import Target, base_url

    if not timeout > 0:
        raise StartupError(f"--timeout must be above 0, not {timeout:g}")
    if json and json != STANDARD_OUTPUT:
        options.check_writable("--json", json)
    if plot:
        options.check_plot(plot)
    loads = options.parse_loads(concurrency, rate, requests)
    workload = Workload(
        model=model or "",
        endpoint=endpoint,
        prompt_words=prompt_words,
        shared_words=shared_words,
        max_tokens=max_tokens,
        ignore_eos=ignore_eos,
        # Fresh, or a second run would find its prompts in the server's cache.
        seed=secrets.randbits(32) if seed is None else seed,
        extra_body=options.parse_extra_body(extra_body),
    )
    run_bench(Target(base_url(url), api_key, timeout), workload, loads, json, plot)
