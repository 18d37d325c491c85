"""A web server on loopback that serves given bytes, well or badly."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["host"], self.path))
        with contextlib.suppress(OSError):
            self._answer(*self.path[1:].split("/", 1))

    def _answer(self, action, argument=""):
        if action == "to":
            self._head(302, location=unquote(argument))
        elif action == "hops":
            self._head(307, location=f"/hops/{int(argument) - 1}" if argument != "1" else "/file")
        elif action == "unsized":
            self._head(200)
            self.wfile.write(bytes(int(argument)))
        elif action == "drip":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nX-Slow: ")
            for _ in range(1200):
                if self.server.closing.wait(0.05):
                    return
                try:
                    self.wfile.write(b".")
                except OSError:
                    return self.server.hung_up.set()
        elif action == "file":
            if self.server.coming:
                self.server.content = self.server.coming.pop(0)
            self._head(200, **{"content-length": len(self.server.content)})
            self.wfile.write(self.server.content)
        else:
            self._head(404)

    def _head(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def file_server(content, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.content, server.seen = content, []
        # What the next requests for the file get, in turn.
        server.coming = []
        server.closing, server.hung_up = threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
