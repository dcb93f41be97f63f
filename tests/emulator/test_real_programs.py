"""What training scripts use beside streams. `scripts/` has more, which a GPU can run too."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from streamscope.emulator import autocast
from support.scripts import run_source


def test_autocast_has_the_rule_of_torchs_header_for_each_operation():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    lists = dict(re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)+.*)", header))
    rules = {
        "LOWER_PRECISION_FP": autocast._in_16_bits,
        "FP32": None,
        "FP32_SET_OPT_DTYPE": autocast._giving_32_bits,
        "DIFFERENT_REDISPATCH_SIGNATURE": autocast._giving_32_bits,
        "PROMOTE": autocast._in_widest,
    }
    expected = {
        name: rules[kind] for kind in rules for name in re.findall(r"_\((?:ADD_NS\()?(\w+)", lists[kind])
    }
    assert len(expected) > 100 and {name: autocast.RULES.get(name) for name in expected} == expected
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    names = {re.split(r"::|\.", each)[1] for each in registered if each.startswith("aten::")}
    assert names - {*expected, *autocast.RULES} <= {"_cudnn_rnn"}


def test_autocast_gives_the_dtypes_of_torchs_own_rules(tmp_path):
    """Those apply to torch's fake CUDA tensors, which have no data."""
    source = """
        import torch
        from torch.nn import functional as F
        CALLS = '''a @ b | F.linear(a, b) | F.conv1d(a, b.unsqueeze(2)) | torch.einsum("ij,jk", a, b)
            | a + b | a.sum() | a.sum(0, dtype=torch.half) | a.mean() | a.softmax(0) | a.cumsum(0)
            | a.softmax(0, torch.half) | a.norm() | torch.ops.aten.norm(a, 2) | a.prod() | a ** 2 | 2 ** a
            | a.log() | a.sqrt() | a.rsqrt() | F.layer_norm(a, [4, 4], b) | F.group_norm(a, 2) | F.gelu(a)
            | F.softplus(a) | F.mse_loss(a, b) | F.interpolate(a.view(1, 4, 4), 8) | a.ravel().dot(b.ravel())
            | a.addcmul(b, b) | a.atan2(b) | torch.cat([a, b]) | torch.mm(a, a, out=a.clone())
            | F.normalize(a) | torch.linalg.multi_dot([a, b, a]) | a.long().sum()'''
        def dtypes():
            global a, b
            for low in torch.half, torch.bfloat16:
                for kinds in (low, low), (low, torch.float), (torch.float, low), (torch.double,) * 2:
                    a, b = (torch.ones(4, 4, device="cuda", dtype=each) for each in kinds)
                    torch.set_autocast_enabled("cuda", True), torch.set_autocast_dtype("cuda", low)
                    print([(call, eval(call.strip()).dtype) for call in CALLS.split("|")])
        if torch.cuda.is_available():
            dtypes()
        else:
            with torch._subclasses.FakeTensorMode():
                dtypes()
    """
    run = run_source(tmp_path, source)
    expected = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        capture_output=True,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert expected.returncode == 0, expected.stderr
    assert run.stdout.splitlines()[:8] == expected.stdout.splitlines(), run.stderr


def test_compiled_code_runs_in_every_spelling_and_its_wait_is_listed(tmp_path):
    source = """
        import torch
        from torch import nn
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        def halve(x):
            return x / x.max().item()  # wait
        class Halve(nn.Module):
            def forward(self, x):
                return halve(x)
        (in_place := Halve()).compile()
        spellings = [
            torch.compile(halve), torch.compile(fullgraph=True, mode="max-autotune")(halve), in_place,
            torch.compile(Halve(), dynamic=True), torch.compiler.compile(halve, backend="aot_eager"),
            torch._dynamo.optimize("inductor")(halve), torch.compile(halve, disable=True),
            torch.compile(torch.compiler.disable(halve)), torch.compile(type("Class", (Halve,), {}))(),
        ]
        for each in spellings:
            assert each(torch.tensor([1.0, 2.0]).cuda()).tolist() == [0.5, 1]
        assert list(torch.compile(nn.Linear(1, 1)).state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]

        q = torch.randn(1, 2, 128, 16, device="cuda", requires_grad=True)
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128)
        flexible = torch.compile(flex_attention)(q, q, q, lambda score, b, h, i, j: score * 2, mask)
        plain = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.5)
        results = [(each, torch.autograd.grad(each.sin().sum(), q)) for each in (flexible, plain)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        torch.compile(halve, mode="fastest")
    """
    run = run_source(tmp_path, source)
    assert run.stderr.startswith("Traceback") and "Unrecognized mode=fastest" in run.stderr
    assert " ".join(run.stdout.split()).count("would fuse it into fewer launches") == 1
    assert [wait["count"] for wait in run.overall["waits"] if wait["where"] == run.line("wait")] == [9]


def test_a_recurrent_layer_is_one_operation_in_each_direction(tmp_path):
    source = """
        import torch
        for kind in torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN:
            layer = kind(8, 8, num_layers=2, dropout=0.1, device="cuda")
            layer(torch.ones(100, 2, 8, device="cuda"))[0].sum().backward()
        with torch.cuda.nvtx.range("outer"):
            number = torch.cuda.nvtx.range_start("inner")
        torch.cuda.nvtx.range_end(number)
    """
    run = run_source(tmp_path, source)
    names = [run.recording.table[i].name for i in run.recording.tracks[0].ops]
    assert names.count("cudnn::rnn") == names.count("cudnn::rnn_backward") == 3 and len(names) < 80
    saved = (tmp_path / "run.jsonl").read_text()
    assert "start of inner" in saved and "end of inner" in saved and "fuse" not in run.stdout


REFUSED = {
    "torch.utils.cpp_extension.load_inline('a', '', cuda_sources='__global__ void f() {}')": "in Triton",
    "torch.utils.cpp_extension.load('a', ['a.cpp', 'b.cu'])": "in Triton",
    "torch.cuda._compile_kernel('', 'f')": "in Triton",
    "torch.distributed.init_process_group('nccl')": "as one process",
    "torch.distributed.launcher.api.launch_agent(None, print, [])": "as one process",
    "torch.multiprocessing.spawn(print, nprocs=2)": "as one process",
    "multiprocessing.reduction.ForkingPickler.dumps(x)": "tensor.cpu()",
    "torch.cuda.memory._record_memory_history()": "memory_summary()",
    "torch.export.export(torch.nn.ReLU(), (x,))": ".cpu() first",
    "torch.cuda.MemPool()": "Leave that call out",
    "torch.cuda.Event().ipc_handle()": "",
    "torch.cuda.cudart().cudaHostRegister(0, 0, 0)": "",
    "x.to_sparse()": "",
    "x.__dlpack__()": "",
}


def test_what_needs_a_gpu_or_several_processes_says_what_to_do_instead(tmp_path):
    source = f"""
        import multiprocessing.reduction, torch.distributed.launcher.api, torch.utils.cpp_extension
        x = torch.ones(2, device="cuda")
        for call in {list(REFUSED)}:
            try:
                eval(call)
            except NotImplementedError as error:
                print(error)
        torch.cuda.utilization()
    """
    run = run_source(tmp_path, source)
    for (call, advice), line in zip(REFUSED.items(), run.stdout.splitlines(), strict=False):
        assert "is not supported" in line and advice in line, call
    assert 'script.py", line 9' in run.stderr and "torch.cuda.utilization is not supported" in run.stderr
