"""That the benchmark runs, and compares like with like. No test here looks at a speed."""

import json
import sys
from unittest import mock

import pytest
import torch

from streamscope.benchmarks import measure, peer_transformers, serving
from streamscope.benchmarks.counterparts import launched_alike, matmul_meter
from streamscope.benchmarks.engines import Workload
from streamscope.cli.commands import bench
from streamscope.cli.main import main
from streamscope.kernels import bandwidth
from streamscope.runtime.devices import open_device
from streamscope.serving import Engine
from support.checkpoints import load_on, some_tokens
from support.cuda_double import cuda_double


@pytest.fixture
def results(small, capsys, monkeypatch):
    for name, value in [("_DEEP", 70), ("_PROMPTS", (66, 4)), ("_GENERATED", 3), ("_REST_S", 0)]:
        monkeypatch.setattr(measure, name, value)
    monkeypatch.setattr(
        measure, "matmul_meter", lambda model: lambda: 1.0
    )  # the ceilings take most of the time
    monkeypatch.setattr(serving, "AT_ONCE", (3,))
    monkeypatch.setattr(serving, "_ANSWER", (2, 5))
    monkeypatch.setitem(bandwidth._ROWS_AND_PASSES, "cpu", (8, 1))
    monkeypatch.setitem(sys.modules, "streamscope.benchmarks.peer_llama_cpp", None)

    def run(*weights):
        command = ["bench", "--model", str(small), "--device", "cpu", "--rounds", "2", "--json"]
        assert main([*command, "--weights", *weights]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_every_case_has_us_and_each_installed_peer(results):
    figures = results("auto", "int4")
    names = ["decode", "decode at depth 70", "66-token prompt", "4-token prompt"]
    assert [case["name"] for case in figures["cases"]] == [*names, *(f"{name}, int4" for name in names)]
    for case in figures["cases"]:
        engines = {engine["name"] for engine in case["engines"]}
        assert {"streamscope", "streamscope --fuse"} <= engines
        assert ("transformers" in engines) == (case["weights"] == "auto")
        assert all(0 < each["lowest"] <= each["tok_s"] <= each["highest"] for each in case["engines"])
        assert all(each["share_of_ceiling"] > 0 for each in case["engines"])
    assert {each["name"] for each in figures["kernels"]} == {
        *("embedding", "rmsnorm", "matvec", "matmul", "rope", "swiglu", "add"),
        *("split_attention", "flash_attention"),
    }
    assert "Without llama.cpp" in "\n".join(bench._lines(figures))
    assert "transformers" in "\n".join(bench._table(figures["cases"][0]))
    plain, quantized = ([each["name"] for each in case["engines"]] for case in figures["serving"])
    assert (
        plain == [*quantized, "transformers, static batches"] and quantized[1] == "streamscope --no-overlap"
    )
    assert all(
        min(each["between_tokens_ms"], each["first_token_ms"], each["tok_s"]) > 0
        for each in figures["serving"][0]["engines"]
    )
    assert "serving 3 at once, int4" in next(bench._serving_table(figures["serving"][1]))


def test_transformers_padded_batch_is_the_same_work_as_ours(device, small):
    model, prompts, seen = load_on(device, small), [some_tokens(n, n) for n in (3, 9)], []
    theirs = peer_transformers._their_model(model, 64)
    theirs.register_forward_hook(lambda _, __, outputs: seen.append(outputs.logits.argmax(-1)))
    serving._serve(peer_transformers._Server(theirs), [(each, 5) for each in prompts], 2)
    assert torch.cat(seen, dim=1).tolist() == Engine(model).generate(prompts, 5)


def test_on_a_gpu_torchs_side_is_one_graph_too():
    with cuda_double() as cuda:
        calls, ran = [], []

        def work():
            calls.append(torch.cuda.current_stream())
            calls[-1].put(lambda: ran.append(1))

        run = launched_alike(mock.Mock(device=open_device("cuda")), work)
        for _ in range(3):
            run()
        torch.cuda.synchronize()
    assert (len(calls), len(set(calls)), cuda.replays, len(ran)) == (2, 1, 3, 1 + 3)


@pytest.mark.full
def test_the_ceiling_of_arithmetic_is_measured(device, small):
    assert matmul_meter(load_on(device, small))() > 0


def test_a_peer_that_computes_something_else_is_left_out(results, monkeypatch):
    real = peer_transformers.checkpoint_tensors
    monkeypatch.setattr(
        peer_transformers, "checkpoint_tensors", lambda model: ((name, t.flip(0)) for name, t in real(model))
    )
    assert "differ from ours" in results("auto")["absent_peers"]["transformers"]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:::torch")  # its compiler uses what it has itself deprecated
def test_the_compiled_peer_of_a_gpu_generates_what_the_plain_one_does(device, small):
    work = Workload(some_tokens(40), prompts=(8,), depths=(16, 30), n_generated=3)
    model = peer_transformers._their_model(load_on(device, small), work.n_ctx)
    peers = [peer_transformers._Peer(model, work, is_compiled) for is_compiled in (False, True)]
    for depth in (*work.depths, *work.depths):
        assert all(peer.decode(depth) > 0 for peer in peers)
        plain, compiled = (peer._caches[depth].layers[-1].keys for peer in peers)
        torch.testing.assert_close(compiled, plain, rtol=1e-4, atol=1e-4)
