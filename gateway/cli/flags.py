"""Derives a command's flags from the settings dataclasses, so that each is declared once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import typer

from gateway.config.loading import flag_fields
from gateway.config.validation import TOKEN_COUNTS

F = TypeVar("F", bound=Callable[..., None])


def with_setting_flags(
    *kinds: type[Any], only: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[F], F]:
    """The command takes them as `**flags`; those not given are None."""

    def decorate(command: F) -> F:
        signature = inspect.signature(command, eval_str=True)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        added = [
            _flag(kind, each)
            for kind, each in flag_fields(*kinds)
            if each.name not in without and (not only or each.name in only)
        ]
        parameters = [*own, *added]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, [], ())}


def _flag(owner: type[Any], setting: Field[Any]) -> inspect.Parameter:
    hint = get_type_hints(owner)[setting.name]
    options = set(get_args(hint) or [hint]) - {type(None)}
    kind: Any = options.pop() if len(options) == 1 else str
    if get_origin(hint) is dict or setting.name in TOKEN_COUNTS:
        kind = str
    if get_origin(hint) is tuple:
        kind = list[str]
    explanation = setting.metadata["help"]
    if setting.default not in (None, (), MISSING) and "Default:" not in explanation:
        shown = str(setting.default)
        explanation += f" Default: {shown.lower() if isinstance(setting.default, bool) else shown}."
    option = typer.Option(help=explanation, show_default=False)
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
