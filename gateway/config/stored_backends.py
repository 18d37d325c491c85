"""A lazy backend for each model that this machine has, for a server that is given none."""

from __future__ import annotations

from dataclasses import replace

from backends.contract.backend import BackendInfo
from backends.contract.errors import StartupError
from backends.contract.tasks import TASKS_OF_KIND
from backends.runtime.options import LocalOptions
from backends.weights import aliases
from backends.weights.store import stored_models
from backends.weights.stored import StoredModel
from gateway.config.schema import BackendEntry


def stored_backends(pattern: BackendEntry, *, may_be_empty: bool) -> tuple[BackendEntry, ...]:
    """Return an entry like `pattern` for each model. The newest is first, and the default."""
    from backends.offline.survey import first_model_advice, outlook

    if pattern.serving.served_model_name:
        raise StartupError("served_model_name needs a model")
    if pattern.serving.lora_modules:
        raise StartupError("lora_modules need a model")
    trusted = pattern.options.trust_remote_code
    entries: dict[str, BackendEntry] = {}
    for model in sorted(stored_models(), key=_newest_first):
        survey = outlook(LocalOptions(model.name, trust_remote_code=trusted))
        if survey.task is None:
            continue
        # One length is given for all, and is a ceiling.
        longest = pattern.options.max_model_len
        if longest and survey.context_length:
            longest = min(longest, survey.context_length)
        entries[model.name] = replace(
            pattern,
            serving=replace(pattern.serving, model=model.name),
            options=replace(pattern.options, model=model.name, max_model_len=longest),
            known=BackendInfo(
                tasks=TASKS_OF_KIND[survey.task], details={"weight_bytes": model.size}
            ),
        )
    if not (entries or may_be_empty):
        raise StartupError(f"no model: name one, or give --config. {first_model_advice()}")
    return tuple(entries.values())


def _newest_first(model: StoredModel) -> tuple[bool, float]:
    """Sort aliases last: making one must not change what a request without a model gets."""
    return model.store == aliases.STORE, -model.modified
