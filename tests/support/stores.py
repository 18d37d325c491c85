"""Model stores in scratch folders, laid out as their owners lay them out."""

import hashlib
import json
import os


def empty_stores(folder):
    """The environment of a machine that has no models."""
    return {"HF_HUB_CACHE": str(folder / "hub"), "OLLAMA_MODELS": str(folder / "ollama")}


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


def put_in_ollama(folder, name, tag, **layers):
    (blobs := folder / "ollama/blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, content in layers.items():
        (blobs / f"sha256-{(digest := hashlib.sha256(content).hexdigest())}").write_bytes(content)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)})
    (manifests := folder / "ollama/manifests/registry.ollama.ai/library" / name).mkdir(parents=True)
    (manifests / tag).write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
