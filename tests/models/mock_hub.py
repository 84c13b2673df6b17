"""A Hub on loopback with one repository, which fails on request."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tokenizers import Tokenizer, models

REPO = "acme/model"
TEXT = {
    "config.json": {"model_type": "llama"},
    "generation_config.json": {"eos_token_id": 1},
    "tokenizer_config.json": {},
    "chat_template.jinja": "{{ messages }}",
    "tokenizer.json": Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")).to_str(),
}
MODEL = TEXT | {"model.safetensors": "weights"}


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.requests = []  # the names of the files that were asked for, and the paths of the listings
        self.failures = {}  # a status for a file's name, or for "*"; None drops the connection
        self.lists_files = self.is_mirror = self.is_gated = False

    def commit(self, files, ref="main"):
        contents = {name: _encoded(content) for name, content in files.items()}
        commit = self.refs[ref] = _sha1(
            repr([(name, _sha1(each)) for name, each in contents.items()]).encode()
        )
        self.commits[commit] = contents
        return commit


def _encoded(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def _sha1(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        repo, _, rest = path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = hub.refs.get(revision, revision)
        hub.requests.append(name or path)
        if failures := [hub.failures[key] for key in (name, "*") if key in hub.failures]:
            if failures[0]:
                self.reply(failures[0])
        elif path.startswith("/api/"):
            self.list_files(path)
        elif repo != REPO:
            self.refuse(401, "RepoNotFound")
        elif hub.is_gated:
            self.refuse(401, "GatedRepo")
        elif commit not in hub.commits:
            self.refuse(404, "RevisionNotFound")
        elif name not in hub.commits[commit]:
            self.refuse(404, "EntryNotFound", {"X-Repo-Commit": commit})
        else:
            text = hub.commits[commit][name]
            self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{_sha1(text)}"'}, text)

    do_HEAD = do_GET

    def list_files(self, path):
        commit = self.server.refs["main"]
        files = self.server.commits[commit].items()
        tree = [{"type": "file", "path": name, "size": len(text), "oid": _sha1(text)} for name, text in files]
        listing = tree if "/tree/" in path else {"id": REPO, "sha": commit}
        self.reply(200 if self.server.lists_files else 500, text=_encoded(listing))

    def refuse(self, status, code, headers=None):
        if self.server.is_mirror:
            self.reply(404)
        else:
            self.reply(status, {"X-Error-Code": code} | (headers or {}))

    def reply(self, status, headers=None, text=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(text)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text)

    def log_message(self, *arguments):
        pass
