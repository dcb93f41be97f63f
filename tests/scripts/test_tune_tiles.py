"""The sweep of tile sizes, so that a typo cannot waste a run on a GPU. No test here looks at a speed."""

import importlib
import inspect
from dataclasses import replace

import pytest

from streamscope.kernels import tiles
from streamscope.kernels.tiles import TILES
from support import ROOT
from support.checkpoints import load_on
from support.devices import full, on


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    for kind, entry in TILES.items():
        monkeypatch.setitem(TILES, kind, entry)  # to be put back
    script = importlib.import_module("tune_tiles")
    candidates = {"cpu": [TILES["cpu"].attention_splits, 4], "cuda": [4]}
    monkeypatch.setattr(script, "SWEEP", {"attention_splits": (script.Load(70, 1, 2), candidates)})
    return script


@on("cpu", full("cuda-double"))
@pytest.mark.parametrize(("seconds", "wins"), [(0.5, True), (0.99, False), (2, False)])
def test_only_a_clear_gain_changes_the_table(sweep, device, small, monkeypatch, seconds, wins):
    before, measured = TILES[device.kind], sweep.Trial.seconds

    def rigged(trial):
        assert measured(trial) > 0
        return seconds if trial._tiles.attention_splits == 4 else 1

    monkeypatch.setattr(sweep.Trial, "seconds", rigged)
    after = sweep.tune([load_on(device, small)], "attention_splits", before, rounds=1)
    assert after == (replace(before, attention_splits=4) if wins else before)


def test_a_candidate_with_other_logits_is_refused(sweep, small, monkeypatch, capsys):
    monkeypatch.setattr(sweep, "_LARGEST_DIFFERENCE", -1)
    sweep.main(["--device", "cpu", "--model", str(small)])
    assert "WRONG LOGITS" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_writing_changes_one_size_of_one_entry(sweep, kind):
    written = {"__name__": tiles.__name__}
    exec(sweep.rewritten(inspect.getsource(tiles), kind, "matvec", (1, 16)), written)
    expected = TILES | {kind: replace(TILES[kind], matvec=(1, 16))}
    assert {key: vars(entry) for key, entry in written["TILES"].items()} == {
        key: vars(entry) for key, entry in expected.items()
    }
