"""Lists what programs may rely on: routes, fields, flags, config keys, metrics and Python names."""

import dataclasses
import inspect

import typer
from prometheus_client.parser import text_string_to_metric_families

import tidemill
from backends.runtime.options import LocalOptions
from backends.upstream.backend import UpstreamOptions
from backends.vision.limits import MediaLimits
from gateway import ray_serve
from gateway.cli.main import app
from gateway.config.schema import KeyOptions, Limits, ServerOptions, ServingOptions
from gateway.ray_serve.options import RayOptions
from tests.support.server import ASK, CHAT, TEXT

SECTIONS = {
    "server": [ServerOptions],
    "limits": [Limits],
    "keys": [KeyOptions],
    "backends": [ServingOptions, LocalOptions],
    "backends.media": [MediaLimits],
    "backends(upstream)": [UpstreamOptions],
    "ray": [RayOptions],
}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"properties": {}}}}
SCORED = {"max_tokens": 2, "temperature": 0, "prompt_logprobs": 0}
REQUESTS = [
    (CHAT, {"messages": ASK, "logprobs": True, "top_logprobs": 1, "truncation": "auto"} | SCORED),
    (CHAT, {"messages": ASK, "tools": [TOOL], "tool_choice": "required", "max_tokens": 30}),
    (CHAT, {"messages": []}),
    (TEXT, {"prompt": "A tide", "logprobs": 0, "echo": True} | SCORED),
    ("/tokenize", {"prompt": "A tide"}),
    ("/detokenize", {"tokens": [50]}),
    (
        "/generate",
        {
            "text": "A tide",
            "sampling_params": {"max_new_tokens": 2, "temperature": 0},
            "return_logprob": True,
            "token_ids_logprob": [50],
        },
    ),
]
PAGES = ("/", "/docs", "/openapi.json", "/openapi.yaml")
REPORTS = ("/v1/models", "/health", "/v1/runtime", "/tokenizer_info")
# Their keys are tokens, ids, or the names of models and libraries.
KEYED_BY_DATA = {"prompt_logprobs", "top_logprobs", "models", "versions"}


def surface(server):
    """Maps each place to the names that it has."""
    found = {}
    for place, name in [*_described(server), *_replies(server), *_metrics(server), *_in_process()]:
        found.setdefault(place, set()).add(name)
    return found


def _described(server):
    document = server.http.get("/openapi.json").json()
    yield from (("pages", path) for path in PAGES if server.status(path) == 200)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield f"routes {method.upper()}", path
            for parameter in operation.get("parameters", ()):
                yield f"parameters {path}", parameter["name"]
    for body, schema in document["components"]["schemas"].items():
        yield from ((f"body {body}", name) for name in schema.get("properties", ()))


def _replies(server):
    for path in REPORTS:
        yield from _fields(f"reply {path}", server.http.get(path).json())
    for path, body in REQUESTS:
        reply = server.send(path, **body)
        yield from _fields(f"reply {path}", reply.json())
        yield from (("headers", name) for name in reply.headers if name.startswith("x-"))
        if reply.is_success and "tokenize" not in path:
            events = server.stream(path, **body, stream_options={"include_usage": True})
            yield from _fields(f"event {path}", events)


def _fields(place, value):
    if isinstance(value, list):
        for each in value:
            yield from _fields(place, each)
    elif isinstance(value, dict):
        for name, each in value.items():
            yield place, name
            if name not in KEYED_BY_DATA:
                yield from _fields(f"{place} {name}", each)


def _metrics(server):
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        if not family.name.startswith("process_"):
            yield f"metrics {family.type}", family.name
            labels = {label for sample in family.samples for label in sample.labels}
            yield from ((f"labels {family.name}", label) for label in labels - {"le"})


def _in_process():
    yield from _flags("tidemill", typer.main.get_command(app))
    for section, kinds in SECTIONS.items():
        for kind in kinds:
            yield from ((f"config {section}", each.name) for each in dataclasses.fields(kind))
    yield "python gateway.ray_serve", ray_serve.build.__name__
    for name in tidemill.__all__:
        yield "python tidemill", name
        yield from _members(f"python {name}", getattr(tidemill, name))


def _flags(name, command):
    yield from ((f"flags {name}", flag) for each in command.params for flag in each.opts)
    yield from ((f"flags {name}", flag) for each in command.params for flag in each.secondary_opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _flags(f"{name} {word}", inner)


def _members(place, kind):
    """Positional parameters are listed with their places."""
    for name, member in vars(kind).items():
        if not name.startswith("_"):
            yield place, name
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            parameters = list(inspect.signature(member).parameters.values())[1:]
            for index, each in enumerate(parameters):
                positional = each.kind is each.POSITIONAL_OR_KEYWORD
                yield f"{place}.{name}", f"{index}:{each.name}" if positional else each.name
