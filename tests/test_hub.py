"""Fetching a model, from a stand-in for the hub on this machine."""

import hashlib
import json
import shutil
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
            server.asked.append(path.name)
            self.send_response(503 if path.name in server.failing else 404 if code else 200)
            if not code:
                self.send_header("ETag", hashlib.sha1(content).hexdigest())
            elif server.sends_error_codes:
                self.send_header("X-Error-Code", code)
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
        server.fetched, server.asked, server.failing, server.sends_error_codes = [], [], [], True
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


@pytest.mark.parametrize("is_a_mirror", [False, True])
def test_a_model_is_fetched_once_and_then_needs_no_hub(hub, generate, small, is_a_mirror):
    hub.sends_error_codes = not is_a_mirror
    first = generate("owner/small")
    assert "Downloading model.safetensors" in first.stderr
    assert sorted(hub.fetched) == sorted(path.name for path in small.iterdir())
    hub.asked.clear()
    second = generate("owner/small")
    assert (second.returncode, second.stderr, hub.asked) == (0, "", [])
    assert json.loads(second.stdout)["tokens"] == json.loads(first.stdout)["tokens"]


def test_offline_a_whole_snapshot_works_and_a_part_of_one_is_not_guessed_at(hub, generate, tmp_path):
    generate("owner/small")
    shutil.rmtree(next(tmp_path.glob("hub/*/.no_exist")))  # as after `hf download`
    hub.failing += ["chat_template.jinja", "tokenizer_config.json"]
    assert generate("owner/small").returncode == 0
    next(tmp_path.glob("hub/*/snapshots/*/tokenizer_config.json")).unlink()
    assert_refused(generate("owner/small"), 1, "cannot fetch chat_template.jinja")


def test_no_hub(hub, generate):
    unplug(hub)
    assert_refused(generate("owner/small"), 1, "cannot fetch", "--random-weights")


def test_a_misspelt_model(generate):
    assert_refused(generate("owner/smal"), 2, "owner/smal is neither a folder nor a model", "spelling")
