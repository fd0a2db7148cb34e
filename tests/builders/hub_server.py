"""A stand-in for the Hugging Face Hub on localhost, which serves the folders under one root as repositories."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

GATE = "Access to this model is restricted, and your request is awaiting a review."


class Hub(ThreadingHTTPServer):
    """`served` lists the files sent. Those in `dropped` break off, and `gated` refuses them all."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.served, self.dropped, self.gated, self.hangs_up = 0, [], set(), False, False

    def files(self, repository):
        folder = self.root / repository
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _digest(*parts):
    return hashlib.sha1(repr(parts).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if hub.hangs_up:
            return
        route = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", unquote(urlsplit(self.path).path)
        )
        files = hub.files(route[1]) if route else {}
        commit = _digest(*sorted(files.items()))
        if not files:
            self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif route[2] == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(data), "oid": _digest(n, data)} for n, data in files.items()
            ]
            self._send(200, json.dumps(tree).encode())
        elif route[2] != "resolve":
            self._send(200, json.dumps({"id": route[1], "sha": commit}).encode())
        elif hub.gated:
            self._send(403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": GATE})
        elif route[3] not in files:
            self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            data = files[route[3]]
            hub.served += [route[3]] if self.command == "GET" else []
            headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(route[3], data)}"'}
            self._send(200, data, headers, whole=route[3] not in hub.dropped)

    def do_HEAD(self):
        self.do_GET()

    def _send(self, status, body, headers=None, *, whole=True):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body if whole else b"")
