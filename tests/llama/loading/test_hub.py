"""Fetching a model, from a stand-in for the hub on this machine."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import cached_assets_path, close_session, constants

from streamscope.cli.main import main
from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.llama import load
from streamscope.llama.loading.hub import _reporting_bar
from support.checkpoints import edit_json, write_checkpoint, write_sentencepiece
from support.commands import assert_refused


@pytest.fixture
def hub(small, tmp_path):
    """It serves owner/small: `hub.folder` as main, and the other folders in `hub.revisions` by name."""

    def commit_of(revision):
        return hashlib.sha1(revision.encode()).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repo, _, rest = self.path.partition("/resolve/")
            asked, _, name = rest.partition("/")
            revision = next((each for each in server.revisions if asked in (each, commit_of(each))), "")
            status, code, content = 200, None, b""
            if repo.startswith("/api/models/owner/small"):
                names = [{"rfilename": path.name} for path in server.folder.iterdir()]
                content = json.dumps({"id": "owner/small", "siblings": names}).encode()
            elif repo != "/owner/small":
                status, code = (403, "GatedRepo") if repo == "/owner/gated" else (404, "RepoNotFound")
            elif not revision:
                status, code = 404, "RevisionNotFound"
            elif (path := server.revisions[revision] / name).is_file():
                content = path.read_bytes()
            else:
                status, code = 404, "EntryNotFound"
            server.asked.append(name)
            busy = server.busy.pop() if server.busy and self.command in server.busy_at else None
            self.send_response(busy or (503 if name in server.failing else status))
            if busy:
                self.send_header("X-Error-Message", "Ask the owner.")
            if not code:
                self.send_header("ETag", hashlib.sha1(content).hexdigest())
            elif server.sends_error_codes:
                self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", commit_of(revision))
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            if "/resolve/" in self.path:
                server.fetched.append(self.path.rpartition("/")[2])
            content = self.do_HEAD()
            if server.stalls and self.path.endswith("model.safetensors"):
                server.stalls.wait()
            else:
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched, server.asked, server.failing, server.sends_error_codes = [], [], [], True
        server.busy = []  # the statuses of the next answers, last first
        server.stalls = None  # or an event: the weights never come, and the request ends when it is set
        server.busy_at = ("HEAD", "GET")
        server.folder = shutil.copytree(small, tmp_path / "served")
        server.revisions = {"main": server.folder}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def _only_this_hub(hub, tmp_path, monkeypatch):
    """huggingface_hub reads its environment when it is imported, so its constants are set instead."""
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(
        "huggingface_hub.cached_assets_path", partial(cached_assets_path, assets_dir=tmp_path / "assets")
    )
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the retries
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    close_session()  # its client remembers the proxies
    yield
    close_session()


@pytest.fixture
def generate(capsys):
    def run(model, *options):
        capsys.readouterr()
        words = [
            "generate",
            "Hi",
            "--json",
            "--max-tokens",
            "3",
            "--device",
            "cpu",
            "--model",
            model,
            *options,
        ]
        result = subprocess.CompletedProcess(words, main(words), *capsys.readouterr())
        if result.returncode:  # keep the refusal, without the progress that came before it
            result.stderr = re.sub(r"Downloading .*\n", "", result.stderr)
        return result

    return run


def forget_what_is_absent(home):
    """As after `hf download`."""
    for folder in (*home.glob("hub/*/.no_exist"), home / "assets"):
        shutil.rmtree(folder)


def unplug(hub):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize("is_a_mirror", [False, True])
def test_a_model_is_fetched_once_and_then_needs_no_hub(hub, generate, small, tmp_path, is_a_mirror):
    hub.sends_error_codes = not is_a_mirror
    for unneeded in ("pytorch_model.bin", "tokenizer.model", "README.md"):
        (hub.folder / unneeded).write_text("not needed")
    first = generate("owner/small")
    assert "Downloading model.safetensors" in first.stderr
    assert sorted(hub.fetched) == sorted(path.name for path in small.iterdir())
    assert any(tmp_path.glob("hub/*/.no_exist")) != is_a_mirror  # only huggingface_hub itself writes there
    hub.asked.clear()
    second = generate("owner/small")
    assert (second.returncode, second.stderr, hub.asked) == (0, "", [])
    assert json.loads(second.stdout)["tokens"] == json.loads(first.stdout)["tokens"]


def test_offline_a_whole_snapshot_works_and_a_part_of_one_is_not_guessed_at(hub, generate, tmp_path):
    generate("owner/small")
    forget_what_is_absent(tmp_path)
    hub.failing += ["chat_template.jinja", "tokenizer_config.json"]
    assert generate("owner/small").returncode == 0
    next(tmp_path.glob("hub/*/snapshots/*/tokenizer_config.json")).unlink()
    assert_refused(generate("owner/small"), 1, "cannot fetch chat_template.jinja")


def test_a_revision_is_fetched_and_then_needs_no_hub(hub, generate, small, tmp_path):
    hub.revisions["v1"] = write_checkpoint(
        shutil.copytree(small, tmp_path / "v1"), shard_size="100KB", eos_token_id=5
    )
    (tmp_path / "v1" / "model.safetensors").unlink()
    assert generate("owner/small", "--revision", "v1").returncode == 0
    assert load("owner/small", "cpu").stop_ids == {257}
    assert_refused(generate("owner/small", "--revision", "v2"), 2, "owner/small has no revision 'v2'")
    assert_refused(generate("owner/small", "--revision", "../v1"), 2, "'../v1' is no revision")
    unplug(hub)
    for name in ("v1", hashlib.sha1(b"v1").hexdigest()):
        assert load("owner/small", "cpu", revision=name).stop_ids == {5}


def test_a_sentencepiece_model_works_offline(hub, generate, tmp_path):
    (hub.folder / "tokenizer.json").unlink()
    write_sentencepiece(hub.folder, vocab_size=301)
    first = json.loads(generate("owner/small").stdout)
    forget_what_is_absent(tmp_path)
    unplug(hub)
    assert json.loads(generate("owner/small").stdout)["tokens"] == first["tokens"]


def test_a_model_too_large_costs_no_download(hub, generate):
    edit_json(hub.folder / "config.json", hidden_size=6 << 16, intermediate_size=1 << 24)
    assert_refused(generate("owner/small"), 2, "the weights in bfloat16 would take", "smaller model")
    assert hub.fetched == ["config.json"]
    with pytest.raises(ValueError, match="smaller model"):
        load("owner/small", "cpu")
    assert "model.safetensors" not in hub.fetched


def test_a_context_too_large_costs_no_download(hub, generate):
    edit_json(hub.folder / "config.json", num_hidden_layers=1000, head_dim=256)
    assert_refused(generate("owner/small", "--context", "16000000"), 2, "KV cache", "smaller --context")
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pytorch_model.bin", "", "pytorch_model.bin is a pickle"),
        ("m.gguf", "", "m.gguf is GGUF"),
        ("quantize_config.json", "{}", "quantized (GPTQ"),
        ("model.safetensors.index.json", '{"weight_map": {"a.qweight": "a.safetensors"}}', "quantized (GPTQ"),
    ],
)
def test_weights_that_we_cannot_use_are_named_and_not_fetched(hub, generate, name, content, message):
    (hub.folder / "model.safetensors").unlink()
    (hub.folder / name).write_text(content)
    assert_refused(generate("owner/small"), 2, message)
    assert all(each.endswith(".json") for each in hub.fetched)


def test_a_gated_model(generate):
    assert_refused(generate("owner/gated"), 2, "owner/gated is gated", "hf auth login")


def test_no_hub(hub, generate, monkeypatch):
    unplug(hub)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waits to try again"))
    assert_refused(result := generate("owner/small"), 1, "cannot fetch", "Check the network")
    assert "--random-weights" not in result.stderr  # it would need the config too
    assert_refused(generate(DEFAULT_MODEL), 1, "cannot fetch", "--random-weights")  # whose shape is built in


def test_a_model_that_is_half_fetched_is_not_tried_again_offline(hub, generate, monkeypatch):
    hub.failing.append("model.safetensors")
    generate("owner/small")
    unplug(hub)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waits to try again"))
    assert_refused(generate("owner/small"), 1, "cannot fetch model.safetensors", "Check the network")


@pytest.mark.full
def test_quitting_the_screen_during_a_download_leaves_no_unfinished_file(hub, generate, tmp_path):
    pytest.importorskip("textual")
    pytest.importorskip("pyte")
    from support.terminal import terminal

    hub.stalls = threading.Event()
    place = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    try:
        with terminal(
            "--model", "owner/small", "--device", "cpu", **place, HF_HUB_CACHE=f"{tmp_path}/hub"
        ) as t:
            t.wait(lambda: "model.safetensors" in hub.fetched and any(tmp_path.rglob("*.incomplete")))
            os.write(t.fd, b"q")
            assert t.ends_with() == 0
    finally:
        hub.stalls.set()
        hub.stalls = None
    assert not any(tmp_path.rglob("*.incomplete"))
    assert generate("owner/small").returncode == 0


def test_a_hub_that_never_answers_is_asked_once(hub, generate, monkeypatch):
    hub.shutdown()  # its port stays open
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waits to try again"))
    assert_refused(generate("owner/small"), 1, "cannot fetch config.json", "timed out")


def test_offline_mode_is_named(hub, generate, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(generate("owner/small"), 1, "not in the cache, and HF_HUB_OFFLINE is set")
    assert hub.asked == []


def test_a_misspelt_model(generate):
    assert_refused(generate("owner/smal"), 2, "owner/smal is neither a folder nor a model", "spelling")


@pytest.mark.parametrize("request_kind", ["HEAD", "GET"])
def test_a_busy_hub_is_tried_again(hub, generate, request_kind):
    hub.busy, hub.busy_at = [503, 429, 503], [request_kind]
    assert (generate("owner/small").returncode, hub.busy) == (0, [])


def test_a_cached_model_does_not_wait_for_retries(hub, generate, tmp_path):
    generate("owner/small")
    forget_what_is_absent(tmp_path)
    hub.busy += [503] * 50
    assert (generate("owner/small").returncode, len(hub.busy)) == (0, 49)


def test_what_was_absent_is_forgotten_with_the_hubs_cache(hub, generate, tmp_path):
    hub.sends_error_codes = False
    (hub.folder / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    assert_refused(generate("owner/small"), 2, "neither tokenizer.json")
    (tmp_path / "tokenizer.json").rename(hub.folder / "tokenizer.json")
    shutil.rmtree(tmp_path / "hub")
    assert generate("owner/small").returncode == 0


@pytest.mark.parametrize(
    ("status", "remedy"), [(403, "may read it"), (429, "Try again later"), (503, "later")]
)
def test_a_refusal_gives_the_servers_words_and_does_not_blame_the_network(hub, generate, status, remedy):
    hub.busy += [status] * 50
    assert_refused(result := generate("owner/small"), 1, f"{status} ", "Ask the owner.", remedy)
    assert "network" not in result.stderr


def test_random_weights_are_offered_where_they_then_work(hub, generate):
    hub.failing.append("model.safetensors")
    assert_refused(generate("owner/small"), 1, "--random-weights")
    assert generate("owner/small", "--random-weights").returncode == 0


def test_a_full_disk_is_not_blamed_on_the_network(generate, monkeypatch):
    monkeypatch.setattr(
        "huggingface_hub.file_download.http_get",
        lambda *_, **__: os.write(os.open("/dev/full", os.O_WRONLY), b"x"),
    )
    assert_refused(generate("owner/small"), 1, "config.json", "the disk is full", "Make room in")


def test_two_bars_for_one_file_never_move_the_progress_back():
    shown = []
    bar = _reporting_bar("Downloading", lambda text, fraction: shown.append(fraction))
    received, written = bar(total=100), bar(total=100)
    for each, amount in [(received, 50), (written, 10), (received, 20), (written, 90)]:
        each.update(amount)
        each.refresh()
    assert (shown == sorted(shown), set(shown)) == (True, {0, 0.5, 0.7, 1})
