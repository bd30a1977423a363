"""Real HTTP servers on loopback: one that does as a script says and then behaves, and a mock of the Hub."""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest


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


class Handler(BaseHTTPRequestHandler):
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
def serving(answer, *script, handler=Handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        server.answer, server.script, server.requests = answer, list(script), []
        server.lock, server.closing = threading.Lock(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


WRITE_TOKEN, READ_TOKEN = "hf_mockwrite", "hf_mockread"


class _HubHandler(Handler):
    """The account `ann`, who may write only to her own repositories. Weights go through LFS, as on the Hub.

    A request whose path holds a key of `server.faults` gets that step instead of its answer.
    """

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, server = self.path.partition("?")[0], self.server
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        server.requests.append(path)
        step = next((step for part, step in server.faults.items() if part in path), None)
        if not step and not path.startswith("/lfs/") and self.token not in (WRITE_TOKEN, READ_TOKEN):
            step = status(401, '{"error": "Invalid credentials"}')
        with suppress(OSError):
            (step or self._answer(path))(self)

    do_POST = do_PUT = do_GET

    def _answer(self, path):
        server = self.server
        if path == "/api/whoami-v2":
            role = "write" if self.token == WRITE_TOKEN else "read"
            return reply({"name": "ann", "auth": {"accessToken": {"role": role}}})
        if path == "/api/validate-yaml":
            return reply({})
        if path == "/api/repos/create":
            return self._create(**json.loads(self.body))
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(self.body)["objects"]
            places = [{"actions": {"upload": {"href": f"{server.url}/lfs/{own['oid']}"}}} | own for own in objects]
            return reply({"objects": places})
        if path.startswith("/lfs/"):
            server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            return reply({})
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?(.*)", path).groups()
        if (repository := server.repositories.get(name)) is None:
            return status(404, "{}", X_Error_Code="RepoNotFound")
        if not action:
            files = [{"rfilename": file} for file in repository["files"]]
            return reply({"id": name, "private": repository["private"], "siblings": files})
        if not self._may_write(name):
            return status(403, '{"error": "Forbidden"}')
        if action == "preupload/main":
            paths = [file["path"] for file in json.loads(self.body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return reply(
                {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
            )
        return self._commit(name, repository["files"]) if action == "commit/main" else reply({})

    def _may_write(self, name):
        return self.token == WRITE_TOKEN and name.startswith("ann/")

    def _create(self, name, organization, visibility):
        name = f"{organization}/{name}"
        if not self._may_write(name):
            return status(403, '{"error": "Forbidden"}')
        code = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(name, {"private": visibility == "private", "files": {}})
        return status(code, json.dumps({"url": f"{self.server.url}/{name}"}))

    def _commit(self, name, files):
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        self.server.commits += 1
        oid = f"{self.server.commits:040x}"
        return reply({"commitUrl": f"{self.server.url}/{name}/commit/{oid}", "commitOid": oid})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The real client talks to the mock, with its token, and sees no token of this machine's."""
    from huggingface_hub import constants

    with serving(None, handler=_HubHandler) as server:
        server.repositories, server.blobs, server.faults, server.commits = {}, {}, {}, 0
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        yield server
