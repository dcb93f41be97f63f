"""Through a real terminal: no keys or bytes end the screen, and a terminal that goes away does."""

import os
import random
import re
import signal
import termios
import time

import pytest

pytest.importorskip("textual")
pytest.importorskip("pyte")

from support.devices import full_after
from support.recordings import opened
from support.terminal import PATIENCE_S, terminal

# No q and no ctrl+c, which are meant to end it.
KEYS = [each.encode() for each in "\r\r\r\r\r\x1b\x1b\t\x7f ssnwgxo?tbrfa+-.,[]1234ipcé\x11\x1a\x04\x00"]
KEYS += [
    b"\x1b[" + end for end in b"A B C D H F Z 5~ 6~ 3~ 1;2C I O 200~ 201~ 201~ 99999999999u 1;1R".split()
]
KEYS += [b"\xff", b"\xc3", b"\xed\xa0\x80", b"\x1bOP", b"\x1b[48;0;0;0;0t", b"\x1b[48;99999;99999;1;1t"]
KEYS += [b"\x1b[200~one\rtwo\x1b[2J\xff\x1b[201~", b"\x10switch", b"\x10zoom"]


def burst(chance):
    def one():
        if chance.random() < 0.2:
            button, x, y = (
                chance.choice([0, 0, 2, 32, 64, 65, 999]),
                chance.randint(0, 90),
                chance.randint(0, 23),
            )
            return b"".join(b"\x1b[<%d;%d;%d%b" % (button, x, y, end) for end in (b"M", b"m"))
        return chance.choice(KEYS) * chance.choice([1, 1, 1, 2, 5])

    return b"".join(one() for _ in range(chance.randint(1, 12)))


def live(small, *options):
    return terminal(
        "watch", "Hi", "--model", small, "--device", "cpu", "--ignore-eos", "--max-tokens", 4, *options
    )


def last_words(t):
    return re.sub(r"\x1b\[[\d;]*m", "", t.output.rpartition(b"\x1b[?1049l")[2].decode(errors="replace"))


def pause(t, seconds):
    until = time.monotonic() + seconds
    t.wait(lambda: time.monotonic() > until)
    assert t.process.poll() is None, last_words(t)


@pytest.mark.parametrize("seed", full_after(1, range(12)))
def test_bursts_of_keys_and_bytes_end_nothing(small, tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)  # some bursts save the recording
    chance = random.Random(seed)
    with live(small) as t:
        t.see("ctx.decode")
        for opener in (b"", b"s", b"w", b"?"):
            os.write(t.fd, opener + b"\r" * 5 + b"\x1b" * 3)
            pause(t, 0.3)
        for _ in range(60):
            os.write(t.fd, burst(chance))
            pause(t, chance.choice([0, 0.05, 0.15]))
        os.write(t.fd, b"\x1b[201~")
        pause(t, 0.5)
        assert b"key failed" not in t.output
        os.write(t.fd, b"\x03")
        assert (t.ends_with(), b"Traceback" in t.output) == (0, False), last_words(t)


def test_a_paste_and_keys_typed_ahead_are_asked_whole(small, tmp_path):
    with live(small, "--trace", tmp_path / "run") as t:
        t.see("ctx.decode")
        os.write(t.fd, b"\rquick: \x1b[200~Fix this:\r\tx = 1\r\nprint(y)\x1b[201~")
        t.see("quick: Fix this:␊␉x = 1␊print(y)")
        os.write(t.fd, b"\r")
        t.wait(lambda: b"print(y)" in (tmp_path / "run").read_bytes())
        os.write(t.fd, b"\r\x1b[200~" + b"x" * 1000)
        for _ in range(100):
            t.wait(lambda: os.write(t.fd, b"x" * 1000))
        os.write(t.fd, b"\x1b[201~")
        t.see("not pasted")
    assert opened(tmp_path / "run").questions[-1].text == "quick: Fix this:\n\tx = 1\nprint(y)"


def test_a_paste_that_comes_as_keys_keeps_its_words_apart(small, tmp_path):
    with live(small, "--trace", tmp_path / "run") as t:
        t.see("ctx.decode")
        os.write(t.fd, b"\r")
        t.see("esc to cancel")
        os.write(t.fd, b"Translate this\rone\r\rtwo\r")
        t.wait(lambda: b"Translate this" in (tmp_path / "run").read_bytes())
    assert opened(tmp_path / "run").questions[-1].text == "Translate this\none\n\ntwo"


@pytest.mark.parametrize(("silence_s", "key"), [(0.5, b"\x03"), (4, b"q")])
def test_a_paste_that_never_ends_does_not_keep_the_keyboard(silence_s, key):
    with terminal("replay", "default") as t:
        t.see("ctx.decode")
        os.write(t.fd, b"\x1b[200~abc")
        pause(t, silence_s)
        os.write(t.fd, key)
        assert t.ends_with() == 0


@pytest.mark.parametrize(
    ("words", "text"), [(["replay", "default"], "ctx.decode"), (["learn", "1"], "visualize")]
)
def test_it_ends_with_its_terminal_even_if_no_signal_comes(words, text):
    with terminal(*words) as t:
        t.see(text)
        os.close(t.fd)
        assert t.process.wait(PATIENCE_S) == 0


def test_a_signal_ends_it_even_if_the_terminal_takes_no_output():
    with terminal("replay", "default") as t:
        t.see("ctx.decode")
        termios.tcflow(t.theirs, termios.TCOOFF)
        t.process.send_signal(signal.SIGTERM)
        assert t.process.wait(PATIENCE_S) == -signal.SIGALRM
