"""Fetching a model, from a stand-in for the hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.commands import assert_refused, streamscope

COMMIT = "c" * 40


@pytest.fixture
def hub(small):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repo, _, rest = self.path.partition("/resolve/")
            path = small / rest.partition("/")[2]
            code = "RepoNotFound" if repo != "/owner/small" else None if path.is_file() else "EntryNotFound"
            content = b"" if code else path.read_bytes()
            self.send_response(404 if code else 200)
            self.send_header(*("X-Error-Code", code) if code else ("ETag", hashlib.sha1(content).hexdigest()))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            if "/resolve/" in self.path:
                server.fetched.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def generate(hub, tmp_path):
    def run(model):
        return streamscope(
            *("generate", "Hi", "--json", "--max-tokens", 3, "--device", "cpu", "--model", model),
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
            HF_HOME=tmp_path,
            HF_HUB_CACHE=tmp_path / "hub",
            HF_HUB_OFFLINE=0,
            HF_TOKEN="",
            no_proxy="127.0.0.1",
        )

    return run


def unplug(hub):
    hub.shutdown()
    hub.server_close()


def test_a_model_is_fetched_once_and_then_works_offline(hub, generate, small):
    online = generate("owner/small")
    assert "Downloading model.safetensors" in online.stderr
    assert sorted(hub.fetched) == sorted(path.name for path in small.iterdir())
    unplug(hub)
    offline = generate("owner/small")
    assert (offline.returncode, offline.stderr) == (0, "")
    assert json.loads(offline.stdout)["tokens"] == json.loads(online.stdout)["tokens"]


def test_no_hub(hub, generate):
    unplug(hub)
    assert_refused(generate("owner/small"), 1, "cannot fetch", "--random-weights")


def test_a_misspelt_model(generate):
    assert_refused(generate("owner/smal"), 2, "owner/smal is neither a folder nor a model", "spelling")
