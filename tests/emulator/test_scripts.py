"""`torch.cuda` behaves as on a GPU. Each script in `scripts/` says how, and a real GPU runs the same ones."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import ROOT, lazy_device
from support.commands import streamscope
from support.devices import full
from support.scripts import run_source

LEFT_OUT = {"checks"} if hasattr(torch.jit, "script") else {"checks", "torchscript"}  # gone in torch 2.16
SCRIPTS = [
    each for each in sorted(Path(__file__).with_name("scripts").glob("*.py")) if each.stem not in LEFT_OUT
]
# These ask no `query`.
OF_VALUES = {"both_sides", "reads", "resizing", "settings", "tensors", "torchscript", "training"}
OF_VALUES |= {"fused", "mixed_precision", "older_and_rarer", "recurrent"}
RARER = {"launch_blocking", "older_and_rarer", "recurrent", "torchscript"}
EXAMPLES = sorted((ROOT / "tutorials/examples").glob("[a-z]*.py"))


@pytest.mark.parametrize(
    "script", [full(each) if each.stem in RARER else each for each in SCRIPTS], ids=lambda path: path.stem
)
def test_a_script_passes_with_no_race_and_no_warning(script):
    if script.stem == "resizing" and not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("needs torch 2.12")
    wrapper = [lazy_device.__file__] if script.stem in OF_VALUES else []
    result = streamscope("run", "--device", "cpu", *wrapper, script)
    assert result.returncode == 0, result.stderr + result.stdout[-1500:]
    assert "No race was found.\n" in result.stdout and " warning" not in result.stdout, result.stdout[-1500:]


def test_item_copies_to_pinned_memory_and_waits_for_the_stream(tmp_path):
    run = run_source(tmp_path, "import torch\ntorch.ones(1, device='cuda').item()")
    saved = (tmp_path / "run.jsonl").read_text()
    assert '"pinned"' in saved and "pageable" not in saved + run.stdout
    assert [wait["cause"] for wait in run.overall["waits"]] == ["the host needs a number from the device"]


def test_a_long_queue_takes_little_memory(tmp_path):
    source = """
        import resource, torch
        x, host = torch.ones(1024, 1024, device="cuda"), torch.ones(1024, 1024)
        loops = [
            lambda: (x * 2).sin(),
            lambda: host.to("cuda", non_blocking=True),
            lambda: host.pin_memory().cuda(non_blocking=True),
        ]
        for loop in loops:
            loop(), torch.cuda.synchronize()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for loop in loops:
            torch.cuda._sleep(1_000_000_000)
            for _ in range(200):
                loop()
            torch.cuda.synchronize()
            print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
    """
    results, staged, pinned = map(int, run_source(tmp_path, source).stdout.split()[:3])
    assert results < 50 and staged < 300 and pinned < 300  # MiB, of 1,600 and 800 that were queued


@pytest.mark.full
def test_indices_graphs_and_side_streams_take_bounded_memory(tmp_path):
    source = """
        import resource, torch
        from torch import cuda
        x, side = torch.ones(1 << 20, device="cuda"), cuda.Stream()
        places, total = torch.arange(1 << 20, device="cuda"), x * 0
        def graph():
            with cuda.graph(graph := cuda.CUDAGraph()):
                y = x
                for _ in range(200):
                    y = y + 1
            graph.replay(), graph.replay()
            assert y.eq(201).all()
        def slow_side_stream():
            with side:
                cuda._sleep(1_000_000_000)
            for _ in range(200):
                (y := x * 2).record_stream(side)
                side.wait_stream(cuda.current_stream())
                with side:
                    y.sum()
        def indices():
            for _ in range(90):
                total.index_fill_(0, places, 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for loop in (graph, slow_side_stream, indices):
            loop(), cuda.synchronize()
            print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
    """
    graph, side, indices = map(int, run_source(tmp_path, source).stdout.split()[:3])
    assert graph < 60 and side < 330 and indices < 550  # MiB, of 800, 800 and 720


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("script", SCRIPTS + EXAMPLES, ids=lambda path: path.stem)
def test_the_same_script_passes_on_a_gpu(script):
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.hardware
def test_on_a_gpu_a_script_is_profiled_or_with_device_cpu_checked(tmp_path):
    script, trace = ROOT / "tutorials/examples/early_read.py", tmp_path / "run.jsonl"
    assert streamscope("run", "--trace", trace, script).returncode == 0
    figures = json.loads(streamscope("report", trace, "--json").stdout)
    assert figures["run"]["software"] == "torch.profiler" and figures["overall"]["kernels"] >= 2
    assert any("early_read.py:" in (wait["where"] or "") for wait in figures["overall"]["waits"])
    assert streamscope("run", "--device", "cpu", script).returncode == 1


@pytest.mark.parametrize(
    "example",
    [each if each.stem == "early_read" else full(each) for each in EXAMPLES if each.stem != "hidden_waits"],
    ids=lambda path: path.stem,
)
def test_each_example_runs_and_only_the_mistake_has_a_race(example):
    result = streamscope("run", "--device", "cpu", example)
    assert (result.returncode, result.stderr) == (int(example.stem == "early_read"), "")
    assert " warning" not in result.stdout


def test_the_hidden_waits_are_those_that_the_example_asks_for(tmp_path):
    source = (ROOT / "tutorials/examples/hidden_waits.py").read_text()
    waits = [wait for wait in run_source(tmp_path, source).overall["waits"] if wait["where"]]
    lines = source.splitlines()
    assert {(lines[int(w["where"].split(":")[1]) - 1].strip(), w["count"], w["cause"]) for w in waits} == {
        ("best = scores.max().item()", 3, "the host needs a number from the device"),
        ("positive = scores[scores > 0]", 3, "the result's size depends on the data"),
        ("if clipped.sum() > 0:", 3, "the host needs a number from the device"),
        (
            'scale = torch.tensor(0.5, device="cuda")',
            3,
            "a copy without non_blocking=True blocks until it has run",
        ),
    }


def test_transformers_generates_the_cpus_tokens_and_its_waits_are_listed(tmp_path, real_model):
    source = f"""
        import torch
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained({str(real_model)!r})
        ids = torch.tensor([[504, 6376, 314]])
        print(model.generate(ids, max_new_tokens=6, do_sample=False).tolist())
        tokens = model.to("cuda").generate(ids.cuda(), max_new_tokens=6, do_sample=False)  # generate
        print(tokens.tolist())
    """
    run = run_source(tmp_path, source)
    expected, got = run.stdout.splitlines()[:2]
    assert (run.returncode, got) == (0, expected) and len(json.loads(got)[0]) == 9
    assert any(
        (wait["where"], wait["count"]) == (run.line("generate"), 6)
        and wait["library"].startswith("transformers/")
        for wait in run.overall["waits"]
    )
