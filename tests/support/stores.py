"""Model stores in scratch folders, laid out as their owners lay them out."""

import hashlib
import json
import os


def empty_stores(folder):
    """The environment of a machine that has no models."""
    places = {"HF_HUB_CACHE": "hub", "OLLAMA_MODELS": "ollama"}
    # For aliases, and for the addresses of running servers.
    places |= {"XDG_DATA_HOME": "data", "XDG_STATE_HOME": "state"}
    return {variable: str(folder / name) for variable, name in places.items()}


def use_empty_stores(folder, monkeypatch):
    """The same for this process."""
    for variable, value in empty_stores(folder).items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub"))


def put_in_hub_cache(folder, name, files, within=None):
    """With `within`, each file keeps its path below that folder."""
    root, commit = folder / "hub" / f"models--{name.replace('/', '--')}", "c0ffee".ljust(40, "0")
    for inner in ("blobs", "refs", f"snapshots/{commit}"):
        (root / inner).mkdir(parents=True, exist_ok=True)
    (root / "refs/main").write_text(commit)
    for path in files:
        blob = root / "blobs" / hashlib.sha256(content := path.read_bytes()).hexdigest()
        blob.write_bytes(content)
        link = root / "snapshots" / commit / path.relative_to(within or path.parent)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))


def ollama_blob(folder, media_type, content):
    """Store bytes or a JSON value, and return what refers to them."""
    if not isinstance(content, bytes):
        content = json.dumps(content).encode()
    digest = hashlib.sha256(content).hexdigest()
    (folder / "ollama/blobs").mkdir(parents=True, exist_ok=True)
    (folder / f"ollama/blobs/sha256-{digest}").write_bytes(content)
    return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)}


def ollama_manifest(folder, config=None, **layers):
    listed = [
        ollama_blob(folder, f"application/vnd.ollama.image.{kind}", content)
        for kind, content in layers.items()
    ]
    config = ollama_blob(folder, "application/vnd.docker.container.image.v1+json", config or {})
    return {"schemaVersion": 2, "config": config, "layers": listed}


def put_in_ollama(folder, name, tag, config=None, **layers):
    manifests = folder / "ollama/manifests/registry.ollama.ai/library" / name
    manifests.mkdir(parents=True, exist_ok=True)
    (manifests / tag).write_text(json.dumps(ollama_manifest(folder, config, **layers)))
