"""Pods download a model from a hub whose branch moves. The hub is a mock on the node."""

import hashlib
import http.server
import json
import re
import threading

import pytest

from tests.cluster.node import ADDRESS
from tests.cluster.release import NAME, WAIT

pytestmark = pytest.mark.timeout(900)

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(http.server.ThreadingHTTPServer):
    """Serves one folder as every commit of acme/tiny, and notes what was downloaded."""

    def __init__(self, folder):
        super().__init__((ADDRESS, 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.main = FIRST
        self.downloaded = []


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        asked = r"(?:/api/models)?/acme/tiny/(revision|tree|resolve)/(\w+)/?([^?]*)"
        kind, revision, name = re.match(asked, self.path).groups()
        commit = hub.main if revision == "main" else revision
        if kind == "resolve":
            body = hub.files[name]
            hub.downloaded.append((commit, name))
        elif kind == "tree":
            entry = {"type": "file", "oid": commit}
            files = [entry | {"path": path, "size": len(data)} for path, data in hub.files.items()]
            body = json.dumps(files).encode()
        else:
            files = [{"rfilename": path} for path in hub.files]
            body = json.dumps({"id": "acme/tiny", "sha": commit, "siblings": files}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(node, models):
    with Hub(models / "tiny") as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


def test_new_pods_load_the_first_commit_after_the_branch_has_moved(release, hub):
    env = {"extraEnv": [{"name": "HF_ENDPOINT", "value": f"http://{ADDRESS}:{hub.server_port}"}]}
    model = {"id": "acme/tiny", "existingClaim": ""}
    release.install({"model": model, "gateway": env, "worker": env}, *WAIT)

    hub.main = SECOND
    hub.downloaded.clear()
    release.upgrade()
    release.kubectl("rollout", "restart", f"deploy/{NAME}-worker", f"deploy/{NAME}-gateway")
    release.wait_for_rollouts()

    assert (FIRST, "model.safetensors") in hub.downloaded
    assert {commit for commit, _ in hub.downloaded} == {FIRST}
    with release.client() as client:
        assert client.generate("Hello", max_tokens=1).usage.completion_tokens == 1
