"""Hub ids, against a stand-in for the Hub on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import W4A4, python

COMMIT = "c" * 40
FILES = {name: (W4A4 / name).read_bytes() for name in ("config.json", "model.safetensors")}
REPOS = {
    "team/mxfp4": FILES | {"modeling.py": b"raise SystemExit", "pytorch_model.bin": b"pickle"},
    "team/exl": FILES | {"config.json": b'{"quantization_config": {"quant_method": "exl2"}}'},
}
OPEN = """
import sys, quantscope as qs
for repo in sys.argv[1:]:
    try:
        print(len(qs.open(repo).layers))
    except qs.QuantscopeError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repo, _, name = self.path.split("?")[0].removeprefix("/api/models")[1:].partition("/resolve/")
        name, body = name.partition("/")[2], None
        if repo in REPOS:
            listing = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": file} for file in REPOS[repo]]}
            body = REPOS[repo].get(name) if name else json.dumps(listing).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET" and body:
            self.server.fetched.append(f"{repo}/{name}")
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_only_what_can_be_used_is_downloaded_and_it_then_opens_offline(hub, tmp_path):
    settings = {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path, "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    online = python("-c", OPEN, *REPOS, "team/absent", HF_HUB_OFFLINE=0, HF_TOKEN="", **settings)
    opened, unread, absent = online.stdout.splitlines()
    assert opened == "14"
    assert "'exl2' dialect" in unread
    assert "team/absent does not exist as a local path" in absent and "404" in absent
    files = {path for path in hub.fetched if not path.endswith("/")}
    assert files == {"team/mxfp4/config.json", "team/mxfp4/model.safetensors", "team/exl/config.json"}

    cached, half_cached = python("-c", OPEN, *REPOS, **settings).stdout.splitlines()
    assert cached == "14"
    assert "could not be downloaded" in half_cached
