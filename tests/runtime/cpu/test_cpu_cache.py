"""The cpu device's cache of builds."""

import os
import signal
import subprocess
import sys

import pytest

from streamscope.runtime.cpu.build import Builder, cache_folder
from streamscope.runtime.errors import DeviceUnavailableError

SOURCE = "int answer(void) { return 42; }"
BUILD = f"""
from streamscope.runtime.cpu.build import Builder
print(Builder().library("test", "key", lambda: {SOURCE!r}).answer())
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMSCOPE_CACHE", str(tmp_path / "the cache"))
    return tmp_path / "the cache"


def builds(identity="key"):
    """Whether asking for the library compiles it."""
    asked = []
    assert Builder().library("test", identity, lambda: asked.append(True) or SOURCE).answer() == 42
    return bool(asked)


def compiler_that(tmp_path, monkeypatch, after_writing):
    """Wraps `cc`, and runs this shell code once a library has been written to $out."""
    path = tmp_path / "wrapped-cc"
    path.write_text(
        '#!/bin/sh\ncc "$@" || exit\nfor word; do [ "$last" = -o ] && out=$word; last=$word; done\n'
        f'[ -z "$out" ] || {{ {after_writing}; }}\n'
    )
    path.chmod(0o755)
    monkeypatch.setenv("CC", str(path))


def start_build():
    return subprocess.Popen([sys.executable, "-c", BUILD], stdout=subprocess.PIPE, start_new_session=True)


def test_it_is_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("STREAMSCOPE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "streamscope"


def test_a_build_is_reused_until_the_source_or_the_flags_change(monkeypatch):
    assert [builds(), builds(), builds("other source")] == [True, False, True]
    monkeypatch.setenv("STREAMSCOPE_CFLAGS", "-O1")
    assert [builds(), builds()] == [True, False]


def test_the_same_command_on_another_cpu_builds_anew(tmp_path, monkeypatch):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\nexec cc -D$FEATURE "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    for feature, is_new in [("__ONE_CPU__", True), ("__ANOTHER_CPU__", True), ("__ONE_CPU__", False)]:
        monkeypatch.setenv("FEATURE", feature)
        assert builds() == is_new


def test_two_processes_may_build_at_once(tmp_path, monkeypatch, cache):
    meeting = tmp_path / "meeting"
    meeting.mkdir()
    wait_for_both = f"until [ $(ls {meeting} | wc -l) = 2 ]; do sleep 0.01; done"
    compiler_that(tmp_path, monkeypatch, f"touch {meeting}/$$; {wait_for_both}")
    processes = [start_build(), start_build()]
    assert [process.communicate(timeout=120)[0] for process in processes] == [b"42\n"] * 2
    assert sorted(path.suffix for path in cache.iterdir()) == [".c", ".so"]


def test_a_kill_in_the_middle_of_a_write_leaves_no_library(tmp_path, monkeypatch, cache):
    compiler_that(tmp_path, monkeypatch, '[ -z "$DIE" ] || { truncate -s 999 "$out"; kill -9 0; }')
    with monkeypatch.context() as patch:
        patch.setenv("DIE", "1")
        with start_build() as process:
            assert process.wait() == -signal.SIGKILL
    (abandoned,) = cache.iterdir()
    os.utime(abandoned, (0, 0))
    assert builds()
    assert not abandoned.exists()


@pytest.mark.parametrize("kept_bytes", [0, 5000])
def test_a_damaged_library_is_rebuilt(cache, kept_bytes):
    assert start_build().communicate()[0] == b"42\n"
    (library,) = cache.glob("*.so")
    os.truncate(library, kept_bytes)
    assert start_build().communicate()[0] == b"42\n"


def test_a_cache_that_cannot_be_written_names_the_remedy(cache):
    cache.write_text("a file")
    with pytest.raises(DeviceUnavailableError, match="Set STREAMSCOPE_CACHE"):
        builds()
