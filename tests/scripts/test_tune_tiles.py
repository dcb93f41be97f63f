"""The sweep of tile sizes, so that a typo cannot waste a run on a GPU. No test here looks at a speed."""

import importlib
import inspect
from dataclasses import replace

import pytest

from streamscope.cli.survey import survey
from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.kernels import tiles
from streamscope.kernels.tiles import TILES
from streamscope.llama.loading.presets import PRESETS
from support.checkpoints import load_on
from support.devices import on

pytestmark = pytest.mark.full


@pytest.fixture
def sweep(monkeypatch):
    for kind, entry in TILES.items():
        monkeypatch.setitem(TILES, kind, entry)  # to be put back
    script = importlib.import_module("tune_tiles")
    candidates = {"cpu": [TILES["cpu"].attention_splits, 4], "cuda": [4]}
    monkeypatch.setattr(script, "SWEEP", {"attention_splits": (script.Load(70, 1, 2), candidates)})
    return script


@on("cpu", "cuda-double")
@pytest.mark.parametrize(("seconds", "wins"), [(0.5, True), (0.99, False), (2, False)])
def test_only_a_clear_gain_changes_the_table(sweep, device, small, monkeypatch, seconds, wins):
    before, measured = TILES[device.architecture], sweep.Trial.seconds

    def rigged(trial):
        assert measured(trial) > 0
        return seconds if trial.tiles.attention_splits == 4 else 1

    monkeypatch.setattr(sweep.Trial, "seconds", rigged)
    after = sweep.tune([load_on(device, small)], "attention_splits", before, rounds=1)
    assert after == (replace(before, attention_splits=4) if wins else before)


def test_a_candidate_with_other_logits_is_refused(sweep, small, monkeypatch, capsys):
    monkeypatch.setattr(sweep, "_LARGEST_DIFFERENCE", -1)
    sweep.main(["--device", "cpu", "--model", str(small)])
    assert "WRONG LOGITS" in capsys.readouterr().out


@pytest.mark.parametrize("architecture", ["sm_90", "cpu"])
def test_writing_changes_only_those_sizes_of_one_entry(sweep, architecture):
    source, best, written = inspect.getsource(tiles), TILES[architecture], {"__name__": tiles.__name__}
    for name, value in [
        ("matvec", (1, 16)),
        ("matmul.stages", 5),
        ("matmul", (16, 16, 16)),
        ("matvec_warps", 2),
    ]:
        best, field = sweep.changed(best, name, value), name.partition(".")[0]
        source = sweep.rewritten(source, architecture, field, getattr(best, field))
    exec(source, written)
    assert (best.matvec, best.matmul, best.matvec_warps) == ((1, 16), (16, 16, 16, 4, 5), 2)
    assert {key: vars(entry) for key, entry in written["TILES"].items()} == {
        key: vars(entry) for key, entry in (TILES | {architecture: best}).items()
    }


@pytest.mark.parametrize(
    "name",
    [
        "matmul.warps",
        "matmul.stages",
        "short_matmul.stages",
        "matvec_warps",
        "attention_warps",
        "attention_stages",
    ],
)
def test_warps_and_stages_reach_the_launches(sweep, monkeypatch, name):
    def options():
        return [
            (each.launch.num_warps, each.launch.num_stages) for each in survey(PRESETS[DEFAULT_MODEL], 90)
        ]

    before = options()
    monkeypatch.setitem(TILES, "sm_90", sweep.changed(TILES["sm_90"], name, 16))
    assert options() != before
