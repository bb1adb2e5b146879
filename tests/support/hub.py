"""A stand-in for the hub on loopback, with the routes that huggingface_hub's client uses."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from support import run_python

CONVERSION_BRANCH = "refs/pr/1"
TIMESTAMP = "2024-01-01T00:00:00.000Z"


class StandInHub(ThreadingHTTPServer):
    def __init__(self, home_directory):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.home_directory = home_directory
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files_by_commit = {}
        self.commits_by_branch = {}
        self.gated_repo_ids = set()
        self.private_repo_ids = set()
        self.request_paths = []
        self.upload_error_status = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.stop_server()

    def stop_server(self):
        self.shutdown()
        self.server_close()

    def publish_files(self, repo_id, files, branch="main"):
        """Commit `files`, which is a directory or a dict of contents by name, and return the commit hash."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.files_by_commit[commit] = files
        self.commits_by_branch[repo_id, branch] = commit
        return commit

    def get_files(self, repo_id):
        return self.files_by_commit[self.commits_by_branch[repo_id, "main"]]

    def run_command(self, *args, **environment):
        """Run `zoo` in a new process that uses this hub and its cache."""
        environment |= {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(self.home_directory),
            "HF_HUB_CACHE": str(self.home_directory / "models"),
            "HF_TOKEN": "hf_test",
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        return run_python("-m", "zoo", *args, env=environment)

    @contextmanager
    def redirect_client(self):
        """Point the client in this process at this hub. A request to any other address fails the test."""
        import httpx2
        import huggingface_hub
        from huggingface_hub import constants, hf_api
        from huggingface_hub.utils._http import default_client_factory

        def check_request(request):
            if not str(request.url).startswith(f"{self.url}/"):
                pytest.fail(f"the client tried to request {request.url}")

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_TOKEN", "hf_test")
            patch.setattr(hf_api.api, "endpoint", self.url)
            patch.setattr(constants, "ENDPOINT", self.url)
            patch.setattr(
                constants, "HUGGINGFACE_CO_URL_TEMPLATE", self.url + "/{repo_id}/resolve/{revision}/{filename}"
            )
            patch.setattr(constants, "HF_HUB_CACHE", str(self.home_directory / "models"))
            patch.setattr(constants, "HF_ASSETS_CACHE", str(self.home_directory / "assets"))
            huggingface_hub.set_client_factory(
                lambda: httpx2.Client(trust_env=False, event_hooks={"request": [check_request]})
            )
            try:
                yield self
            finally:
                huggingface_hub.set_client_factory(default_client_factory)


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        hub.request_paths.append(path)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)(?:/([^/]+))?(?:/(.+))?)?", path)
        if not match or (match[1], "main") not in hub.commits_by_branch:
            return self.send_reply(404, {}, {"X-Error-Code": "RepoNotFound"})
        repo_id, route, revision, file_name = match.groups()
        commit = revision
        if revision not in hub.files_by_commit:
            commit = hub.commits_by_branch.get((repo_id, unquote(revision or "main")))
        if commit is None:
            return self.send_reply(404, {}, {"X-Error-Code": "RevisionNotFound"})
        if route == "discussions":
            return self.send_discussions(repo_id)
        if route == "commits":
            details = {"authors": [], "date": TIMESTAMP, "title": "", "message": ""}
            history = [commit, hub.commits_by_branch[repo_id, "main"]]
            return self.send_reply(200, [details | {"id": commit_hash} for commit_hash in history])
        if route != "resolve":
            siblings = [{"rfilename": name} for name in hub.files_by_commit[commit]]
            is_private = repo_id in hub.private_repo_ids
            return self.send_reply(200, {"id": repo_id, "sha": commit, "siblings": siblings, "private": is_private})
        if repo_id in hub.gated_repo_ids:
            return self.send_reply(401, {}, {"X-Error-Code": "GatedRepo"})
        content = hub.files_by_commit[commit][unquote(file_name)]
        self.send_reply(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.upload_error_status:
            self.send_reply(self.server.upload_error_status, {"error": "the server's explanation"})
        elif self.path == "/api/repos/create":
            self.create_repository(json.loads(body))
        elif "/preupload/" in self.path:
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            self.send_reply(200, {"files": files})
        elif "/commit/" in self.path:
            self.create_commit("/".join(self.path.split("/")[3:5]), map(json.loads, body.splitlines()))
        else:
            self.send_reply(200, {})

    def send_discussions(self, repo_id):
        discussions = []
        if (repo_id, CONVERSION_BRANCH) in self.server.commits_by_branch:
            pull_request = {"num": 1, "title": "", "status": "open", "isPullRequest": True, "createdAt": TIMESTAMP}
            pull_request |= {"author": {"name": "SFconvertbot"}, "repo": {"name": repo_id, "type": "model"}}
            discussions.append(pull_request)
        self.send_reply(200, {"discussions": discussions, "count": len(discussions), "start": 0})

    def create_repository(self, request):
        hub = self.server
        repo_id = f"{request['organization']}/{request['name']}"
        if (repo_id, "main") not in hub.commits_by_branch:
            hub.publish_files(repo_id, {})
            if request.get("private") or request.get("visibility") == "private":
                hub.private_repo_ids.add(repo_id)
        self.send_reply(200, {"url": f"{hub.url}/{repo_id}"})

    def create_commit(self, repo_id, operations):
        hub = self.server
        files = dict(hub.get_files(repo_id))
        for operation in operations:
            if operation["key"] == "file":
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
        commit = hub.publish_files(repo_id, files)
        self.send_reply(200, {"commitUrl": f"{hub.url}/{repo_id}/commit/{commit}", "commitOid": commit})

    def send_reply(self, status, content, headers=None):
        is_json = not isinstance(content, bytes)
        body = json.dumps(content).encode() if is_json else content
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if is_json else "application/octet-stream")
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
