"""A small server on loopback that speaks the Hugging Face hub's protocol."""

import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

TOKEN = "token-of-me"  # that user belongs to the organization My-Team


@contextmanager
def serving(repositories, home):
    """`repositories` has each name's commit and folder, and may change. All but openbmb's have main and v2.

    The server's `sent` lists the files that it gave out, and `env` points a command at it, with `home` as its cache.
    """

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_GET(self):
            if self.path == "/api/whoami-v2":
                known = self.headers["Authorization"] == f"Bearer {TOKEN}"
                self.answer(200 if known else 401, json.dumps({"name": "me", "orgs": [{"name": "My-Team"}]}).encode())
                return
            api = self.path.startswith("/api/models/")
            owner, name, *rest = unquote(self.path.removeprefix("/api/models").partition("?")[0]).strip("/").split("/")
            commit, folder = repositories.get(f"{owner}/{name}", (None, None))
            server.asked += 1
            if commit is None:
                self.answer(401, X_Error_Code="RepoNotFound")
            elif rest and rest[1] not in (commit, *(["main", "v2"] if owner != "openbmb" else [])):
                self.answer(404, X_Error_Code="RevisionNotFound")
            elif api:
                files = [{"rfilename": p.relative_to(folder).as_posix()} for p in folder.rglob("*") if p.is_file()]
                self.answer(200, json.dumps({"id": f"{owner}/{name}", "sha": commit, "siblings": files}).encode())
            elif name == "gated":
                self.answer(401, X_Error_Code="GatedRepo")
            elif not (folder / (file := "/".join(rest[2:]))).is_file():
                self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            else:
                body = (folder / file).read_bytes()
                server.sent += [file] * (self.command == "GET")
                self.answer(200, body, X_Repo_Commit=commit, ETag=hashlib.sha256(body).hexdigest())

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sent, server.asked = [], 0
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home)}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub for this process and its children. `hub.put` makes a commit with more files."""
    from huggingface_hub import constants

    repositories = {}

    def put(name, files):
        folder = tmp_path / "hub" / name
        for file, content in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
        repositories[name] = hashlib.sha1(repr((repositories.get(name), name)).encode()).hexdigest(), folder
        return repositories[name][0]

    def point_at(endpoint):
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)

    with serving(repositories, tmp_path / "hf") as server:
        server.put, server.point_at = put, point_at
        point_at(server.env["HF_ENDPOINT"])
        monkeypatch.setenv("HF_HUB_CACHE", cache := str(tmp_path / "hf/hub"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        monkeypatch.chdir(tmp_path)
        yield server
