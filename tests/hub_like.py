"""A stand-in for the Hugging Face Hub on loopback, which the real client talks to."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import yaml
from huggingface_hub import constants, hf_api

TOKEN = "hf_for_the_stand_in"
_REPO = r"(?P<repo>[^/]+/[^/]+)"


@dataclass
class Repository:
    private: bool = False
    refs: dict = field(default_factory=dict)  # to commits
    commits: dict = field(default_factory=dict)  # to their files' bytes, by path

    def commit(self, files, branch="main"):
        commit = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[branch] = commit
        return commit

    @property
    def files(self):
        return self.commits.get(self.refs.get("main"), {})

    @property
    def card(self):
        text = self.files.get("README.md", b"").decode()
        return yaml.safe_load(text.split("---\n")[1]) if text.startswith("---") else {}


class Hub:
    def __init__(self):
        self.repos = {}
        self.downloaded = []
        self.refuses_commits = False

    def put(self, repo, folder, branch="main", subfolder=""):
        """Commit a folder's files, and return the commit."""
        files = {str(Path(subfolder, path.name)): path.read_bytes() for path in folder.iterdir()}
        return self.repos.setdefault(repo, Repository()).commit(files, branch)


def _blob(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def missing(self, code):
        self.reply({"error": code}, 404, X_Error_Code=code)

    def do_GET(self):
        path = self.path.partition("?")[0]
        if path == "/api/whoami-v2":
            known = self.headers["Authorization"] == f"Bearer {TOKEN}"
            return self.reply({"name": "me"}, 200 if known else 401)
        match = re.fullmatch(
            rf"(/api/models)?/{_REPO}(/(?P<verb>revision|tree|resolve)/(?P<at>[^/]+)/?(?P<file>.*))?",
            path,
        )
        repo = match and self.server.hub.repos.get(match["repo"])
        if not repo:
            return self.missing("RepoNotFound")
        revision = unquote(match["at"] or "main")
        commit = repo.refs.get(revision, revision)
        if commit not in repo.commits:
            return self.missing("RevisionNotFound")
        files = repo.commits[commit]
        if match["verb"] == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": _blob(data)}
                for name, data in files.items()
            ]
            return self.reply(entries)
        if match["verb"] == "resolve":
            name = unquote(match["file"])
            if name not in files:
                return self.missing("EntryNotFound")
            self.server.hub.downloaded.append(name)
            return self.reply(files[name], X_Repo_Commit=commit, ETag=f'"{_blob(files[name])}"')
        siblings = [{"rfilename": name} for name in files]
        info = {"id": match["repo"], "sha": commit, "siblings": siblings}
        return self.reply(info | {"tags": repo.card.get("tags", [])})

    do_HEAD = do_GET

    def do_POST(self):
        hub = self.server.hub
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.path == "/api/repos/create":
            asked = json.loads(data)
            name = f"{asked['organization']}/{asked['name']}"
            if name not in hub.repos:
                hub.repos[name] = Repository(asked.get("visibility") == "private")
                hub.repos[name].commit({".gitattributes": b""})
            return self.reply({"url": f"{hub.url}/{name}"})
        match = re.match(rf"/api/models/{_REPO}/(?P<verb>preupload|commit)/main", self.path)
        if match["verb"] == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [file | mode for file in json.loads(data)["files"]]})
        if hub.refuses_commits:
            return self.reply({"error": "no right to write"}, 403)
        repo = hub.repos[match["repo"]]
        files = dict(repo.files)
        for line in map(json.loads, data.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = repo.commit(files)
        url = f"{hub.url}/{match['repo']}/commit/{commit}"
        return self.reply({"commitOid": commit, "commitUrl": url})


@contextmanager
def serving(monkeypatch, cache):
    """Point this process's hub client at a new, empty hub, with a cache of its own."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    hub = server.hub = Hub()
    hub.url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_TOKEN_PATH": str(cache / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **named):
        assert host == "127.0.0.1", f"{host} is not the stand-in"
        return look_up(host, *arguments, **named)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        server.shutdown()
        server.server_close()
