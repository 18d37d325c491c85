"""A stand-in for Hugging Face's hub, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
_TREE = re.compile(r"/api/models/([^/]+/[^/]+)/tree/[^/]+")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)")


def _sha(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        if self.server.is_mute:
            self.server.closing.wait(60)
            return
        path = unquote(urlsplit(self.path).path)
        found = _TREE.fullmatch(path) or _INFO.fullmatch(path) or _FILE.fullmatch(path)
        files = self.server.repositories.get(found[1]) if found else None
        if files is None:
            return self._send(404, b"{}", {"x-error-code": "RepoNotFound"})
        commit = _sha(repr({name: _sha(content) for name, content in files.items()}).encode())
        if found.re is _TREE:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": _sha(content)}
                for name, content in files.items()
            ]
            return self._send(200, json.dumps(tree).encode())
        if found.re is _INFO and found[2] not in (None, "main", "v2", commit):
            return self._send(404, b"{}", {"x-error-code": "RevisionNotFound"})
        if found.re is _INFO:
            return self._send(200, json.dumps({"id": found[1], "sha": commit}).encode())
        content = files[found[2]]
        if self.command == "GET":
            self.server.downloads.append(found[2])
        return self._send(200, content, {"x-repo-commit": commit, "etag": _sha(content)})

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"content-length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def stand_in_hub():
    """Fill its `repositories` with the bytes of files, by repository and path."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.repositories = {}
        hub.downloads = []
        hub.is_mute = False
        hub.closing = threading.Event()
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.environment = {"HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1", "HF_TOKEN": ""}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


def use_in_this_process(hub, monkeypatch):
    """The hub's client has read its environment when it was imported."""
    files = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
