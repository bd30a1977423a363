"""A real HTTP server on loopback, which does as a script says and then behaves."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def status(code, text="", **headers):
    return lambda handler: handler.send(code, text, {name.replace("_", "-"): value for name, value in headers.items()})


def reply(value):
    return status(200, json.dumps(value))


def stall(handler):
    handler.server.closing.wait(30)


def drip(handler):
    """Never silent for long, and never done."""
    handler.send_response(200)
    handler.end_headers()
    while not handler.server.closing.wait(0.02):
        handler.wfile.write(b" ")


def hang_up(handler):
    handler.connection.close()


def lengths(body):
    return {"rewards": [len(text) for text in body["completions"]]}


def completion(text, finish_reason="stop"):
    return {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}


def answers_in(body):
    return re.findall(r"<answer_[ab]>\n(.*?)\n</answer_[ab]>", body["messages"][-1]["content"], re.DOTALL)


def longer_wins(body):
    first, second = map(len, answers_in(body))
    return completion(
        f"Not [[A]] or [[B]] at once, but [[{'A' if first > second else 'B' if first < second else 'TIE'}]]"
    )


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(
                SimpleNamespace(path=self.path, headers=self.headers, body=body, at=time.time())
            )
            step = self.server.script.pop(0) if self.server.script else None
        with suppress(OSError):
            (step or reply(self.server.answer(body)))(self)

    def send(self, code, text, headers):
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(text.encode())}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(answer, *script):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.script, server.requests = answer, list(script), []
        server.lock, server.closing = threading.Lock(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
