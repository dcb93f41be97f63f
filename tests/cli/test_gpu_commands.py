"""`streamscope kernels` and `streamscope doctor`."""

import json
import re
from pathlib import Path

import pytest
import torch

from streamscope.cli.main import main
from streamscope.runtime.cuda.targets import parse_target
from support.commands import streamscope


@pytest.fixture
def command(capsys):
    def run(*arguments):
        exit_code = main(list(map(str, arguments)))
        return exit_code, *capsys.readouterr()

    return run


@pytest.mark.full
def test_kernels_for_a_target_as_json():
    result = streamscope("kernels", "--target", "sm_90", "--json", HF_HUB_OFFLINE=1)
    assert (result.returncode, result.stderr) == (0, "")
    kernels = json.loads(result.stdout)
    types = {"name": str, "registers": int, "spills": int, "shared": int, "tensor_cores": bool}
    assert all(type(kernel[key]) is kind for kernel in kernels for key, kind in types.items())
    heads = {kernel["name"]: kernel["tensor_cores"] for kernel in kernels if "head" in kernel["steps"]}
    assert heads == {"matvec_kernel": False, "matmul_kernel": True}


def test_the_table_has_the_same_figures(command):
    (figures,) = json.loads(command("kernels", "flash_attention", "--target", "sm_80", "--json")[1])
    table = command("kernels", "flash_attention", "--target", "sm_80")[1]
    assert re.search(
        rf"flash_attention +\S+ +{figures['registers']} +0 +{figures['shared'] >> 10} KiB +yes", table
    )
    assert "Compiled, not run" in table


def test_without_a_target_it_lists_a_folders_kernels(command, small):
    kernels = json.loads(command("kernels", "--model", small, "--json")[1])
    assert {(k["constants"]["N"], k["constants"]["K"]) for k in kernels if "head" in k["steps"]} == {
        (301, 72)
    }
    assert not any("registers" in kernel for kernel in kernels)
    assert re.search(
        r"^rmsnorm +128 +attention norm; ffn norm$", command("kernels", "--model", small)[1], re.M
    )


@pytest.mark.parametrize(
    ("stage", "phrase"), [("triton", "def matvec_step"), ("ir", "tt.func"), ("ptx", ".target sm_80")]
)
def test_a_kernels_code_at_each_stage(command, stage, phrase):
    exit_code, out, _ = command("kernels", "matvec", "--target", "sm_80", "--show", stage)
    assert (exit_code, phrase in out, "matvec.py" in out) == (0, True, False)


def test_a_t4_gets_fp16_and_a_warning(command):
    assert "f16>" in (ir := command("kernels", "swiglu", "--target", "sm_75", "--show", "ir")[1])
    assert "bf16" not in ir
    assert "does not officially support" in command("kernels", "swiglu", "--target", "sm_75")[1]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--target", "sm_35"], "unknown target 'sm_35': use sm_75"),
        (["--target", "sm_00"], "unknown target 'sm_00'"),
        (["--target", ""], "unknown target ''"),
        (["--target", "H100"], "sm_90 (H100, H200)"),
        (["softmax"], "Its kernels are: embedding, rmsnorm"),
        (["--show", "ptx", "--target", "sm_80"], "name it"),
        (["add", "--show", "ir"], "add --target"),
    ],
)
def test_bad_input_to_kernels(command, arguments, phrase):
    exit_code, out, err = command("kernels", *arguments)
    assert (exit_code, out, phrase in err) == (2, "", True)


def test_the_ways_to_write_a_target():
    written = ["sm_90", "SM90", "sm_90a", "90", "9.0", "sm_120", "12.0"]
    assert list(map(parse_target, written)) == [90] * 5 + [120] * 2


def test_without_the_hub_kernels_offers_the_built_in_models(command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    exit_code, _, err = command("kernels", "--model", "owner/not-built-in")
    assert (exit_code, "meta-llama/Llama-3.1-8B" in err, "--random-weights" in err) == (1, True, False)


def verdicts(out):
    return dict(re.findall(r"^(\S+) +(works|does not work)$", out, re.MULTILINE))


def test_doctor_says_what_works(command):
    exit_code, out, _ = command("doctor")
    assert (exit_code, verdicts(out)["run"], verdicts(out)["cpu"]) == (0, "works", "works")
    assert ("cuda", "does not work") in verdicts(out).items() or torch.cuda.is_available()


@pytest.mark.full
def test_doctor_goes_on_after_a_device_that_fails(command, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    out = command("doctor")[1]
    assert (verdicts(out)["cpu"], "interpreter" in verdicts(out)) == ("does not work", True)
    assert verdicts(out)["run"] == "works"
    assert "apt install gcc" in " ".join(out.split())


def test_doctor_fails_if_nothing_works(command, monkeypatch):
    monkeypatch.setattr("streamscope.cli.checkup.device_names", lambda: ["cuda:99"])
    monkeypatch.setattr("streamscope.cli.checkup.ROOT", Path("nowhere"))
    exit_code, _, err = command("doctor")
    assert (exit_code, "streamscope replay" in err) == (1, True)
