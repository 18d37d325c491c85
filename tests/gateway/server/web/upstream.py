"""Another server's two models: `sight` takes pictures, and `blind` refuses them with a 400."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REFUSAL = "Multimodal data provided, but model does not support multimodal requests."


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200, json.dumps({"data": [{"id": "sight"}, {"id": "blind"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if body["model"] == "blind" and "image_url" in json.dumps(body["messages"]):
            self._answer(400, json.dumps({"error": {"message": REFUSAL}}))
            return
        choice = {"index": 0, "delta": {"content": "Seen."}, "finish_reason": "stop"}
        event = {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
        self._answer(200, f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n", "text/event-stream")

    def _answer(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        """Keep the tests' output clean."""


@contextlib.contextmanager
def upstream_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
