"""A hub on the loopback interface, with the one repository acme/tiny, for the real client to talk to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_LISTING, _FILES = "/api/models/acme/tiny", "/acme/tiny/resolve/"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.gated, self.broken = [], False, False
        self.refs, self.commits = {}, {}
        self.publish(folder)

    @property
    def folder(self):
        return self.commits[self.refs["main"]]

    def publish(self, folder, ref="main"):
        """Point a branch or a tag at a new commit, which follows any later change to the folder."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.refs[ref], self.commits[commit] = commit, folder
        return commit

    def files_asked_for(self):
        return {unquote(path.split("/", 5)[-1]) for path in self.requests if path.startswith(_FILES)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.broken:
            return self.reply(400)
        if path == _LISTING or path.startswith(f"{_LISTING}/revision/"):
            revision, name = unquote(path.partition("/revision/")[2]) or "main", None
        elif path.startswith(_FILES):
            revision, name = map(unquote, path.removeprefix(_FILES).split("/", 1))
        else:
            return self.reply(404, error="RepoNotFound")
        commit = hub.refs.get(revision, revision)
        if (folder := hub.commits.get(commit)) is None:
            return self.reply(404, error="RevisionNotFound")
        if name is None:
            siblings = [{"rfilename": file.relative_to(folder).as_posix()} for file in folder.rglob("*.*")]
            return self.reply(200, json.dumps({"id": "acme/tiny", "sha": commit, "siblings": siblings}).encode())
        if hub.gated:
            return self.reply(401, error="GatedRepo")
        if not (folder / name).exists():
            return self.reply(404, error="EntryNotFound", commit=commit)
        return self.reply(200, (folder / name).read_bytes(), commit=commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=None, commit=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        if commit:
            self.send_header("X-Repo-Commit", commit)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder, cache, monkeypatch):
    with Hub(folder) as hub:
        for name, value in {
            "ENDPOINT": hub.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
