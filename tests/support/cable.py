"""A proxy on loopback that breaks streams off after so many events."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Cable(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forwarding)
        self.port, self.http = self.server_port, httpx.Client(base_url=f"http://127.0.0.1:{port}")
        # All POST bodies so far, and how many events the last stream has passed on.
        self.bodies, self.events, self.cuts = [], 0, []
        self.probes = 0
        # Called between a reply's headers and its body.
        self.before_body = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def cut_after(self, *counts):
        """One count for each of the next streams."""
        self.cuts = list(counts)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.http.close()


class _Forwarding(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.probes += 1
        self._send(response := self.server.http.get(self.path), response.content)

    def do_POST(self):
        cable = self.server
        cable.bodies.append(body := self.rfile.read(int(self.headers["content-length"])))
        response = cable.http.post(self.path, content=body, timeout=60)
        events = response.content.split(b"\n\n")[: cable.cuts.pop(0) if cable.cuts else -1]
        cable.events = len(events)
        self._send(response, b"".join(event + b"\n\n" for event in events) or response.content)

    def _send(self, response, content):
        """With the whole reply's length, so that a shorter one is a broken connection."""
        with contextlib.suppress(ConnectionError):
            self.send_response(response.status_code)
            self.send_header("content-length", len(response.content))
            self.send_header("x-tidemill-identity", response.headers.get("x-tidemill-identity", ""))
            self.end_headers()
            if self.command == "POST" and self.server.before_body:
                self.server.before_body()
            self.wfile.write(content)

    def log_message(self, *_):
        pass
