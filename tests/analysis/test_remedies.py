"""Each remedy is applied as it says. The wait must go, no race may come, and the result must stay."""

import json
import textwrap

import pytest

from streamscope.analysis import causes
from streamscope.analysis.remedies import Remedy
from support.profiles import Profile
from support.scripts import run_source

SET_UP = """
import io, json, os, torch
from torch.nn import functional as F
from torch.distributions import Normal
from torch.utils.data import DataLoader

torch.manual_seed(0)
host = torch.arange(4.0)
pinned, staging, landing = host.pin_memory(), host.pin_memory(), host.pin_memory()
x, ids, half = host.cuda(), torch.tensor([0, 2, 2, 1]).cuda(), torch.tensor(0.5).cuda()
matrix, two = torch.tensor([[2.0, 1], [1, 2]]).cuda(), torch.tensor([0, 2]).cuda()
weight = torch.nn.Parameter(x.clone())
optimizer = torch.optim.SGD([weight], lr=0.25, fused=IS_FIXED or None)
scaler, side, layer = torch.amp.GradScaler("cuda"), torch.cuda.Stream(), torch.nn.Linear(2, 2).cuda()
net = torch.nn.Transformer(2, 1, 1, 1, 4, dropout=0).cuda()
causal = net.generate_square_subsequent_mask(2, "cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    doubled = x * 2
torch.save(x, saved := io.BytesIO())
"""
LOOP = """
results = {name: [] for name in CASES}
for i in range(3):
    with torch.profiler.record_function("step"):
        for name, case in CASES.items():
            results[name].append(case(i))
print(json.dumps(results, default=torch.Tensor.tolist))
"""
SCALED = (
    "optimizer.zero_grad(); scaler.scale(weight.square().sum()).backward(); scaler.step(optimizer); "
    "scaler.update(); return weight.detach().clone()"
)
ASYNC = "to('cuda', non_blocking=True)"

# The remedy, the body of a function of the step's number, and that body once the remedy is applied.
PAIRS = {
    "item": (Remedy.KEEP_NUMBER, "return (x * i).sum().item()", "return (x * i).sum()"),
    "at_indices": (
        Remedy.NUMBER_ON_DEVICE,
        "y = x + i; y[two] = 0.5; return y",
        "y = x + i; y[two] = half; return y",
    ),
    "float": (Remedy.KEEP_NUMBER, "return float(x.max() + i)", "return x.max() + i"),
    "format": (Remedy.KEEP_NUMBER, "return float(f'{x.max():.1f}')", "return x.max()"),
    "cpu": (Remedy.KEEP_TENSOR, "return (x + i).cpu().numpy().tolist()", "return x + i"),
    "tolist": (Remedy.KEEP_TENSOR, "return (x + i).tolist()", "return x + i"),
    "print": (Remedy.KEEP_TENSOR, "print(x + i, file=io.StringIO()); return x + i", "return x + i"),
    "to_pinned": (Remedy.KEEP_TENSOR, "return landing.copy_(x + i).clone()", "return x + i"),
    "to_pageable": (
        Remedy.KEEP_TENSOR,
        "return host.clone().copy_(x + i, non_blocking=True)",
        "return x + i",
    ),
    "branch": (Remedy.CHOOSE, "return x if x[1] > i else -x", "return torch.where(x[1] > i, x, -x)"),
    "flag": (Remedy.CHOOSE, "return bool(x.isnan().any())", "return x.isnan().any()"),
    "mask": (Remedy.MASK, "return x[x > i].sum()", "return torch.where(x > i, x, 0).sum()"),
    "masked_select": (
        Remedy.MASK,
        "return x.masked_select(x > i).sum()",
        "return torch.where(x > i, x, 0).sum()",
    ),
    "set_masked": (
        Remedy.MASK,
        "y = x.clone(); y[x > i] += 5; return y",
        "return torch.where(x > i, x + 5, x)",
    ),
    "nonzero": (Remedy.NONZERO, "return (x > i).nonzero()", "return torch.nonzero_static(x > i, size=3 - i)"),
    "where": (Remedy.NONZERO, "return x[torch.where(x > i)].sum()", "return torch.where(x > i, x, 0).sum()"),
    "bincount": (
        Remedy.BINCOUNT,
        "return ids.bincount()",
        "return ids.new_zeros(3).index_add_(0, ids, torch.ones_like(ids))",
    ),
    "repeat": (
        Remedy.OUTPUT_SIZE,
        "return x.repeat_interleave(ids)",
        "return x.repeat_interleave(ids, output_size=5)",
    ),
    "one_hot": (Remedy.NUM_CLASSES, "return F.one_hot(ids)", "return F.one_hot(ids, num_classes=3)"),
    "inv": (Remedy.UNCHECKED, "return torch.linalg.inv(matrix)", "return torch.linalg.inv_ex(matrix)[0]"),
    "inverse": (Remedy.UNCHECKED, "return matrix.inverse()", "return torch.linalg.inv_ex(matrix)[0]"),
    "cholesky": (
        Remedy.UNCHECKED,
        "return torch.linalg.cholesky(matrix)",
        "return torch.linalg.cholesky_ex(matrix)[0]",
    ),
    "solve": (
        Remedy.UNCHECKED,
        "return torch.linalg.solve(matrix, x[:2])",
        "return torch.linalg.solve_ex(matrix, x[:2])[0]",
    ),
    "lu": (
        Remedy.UNCHECKED,
        "return torch.linalg.lu_factor(matrix)[0]",
        "return torch.linalg.lu_factor_ex(matrix)[0]",
    ),
    "constant": (Remedy.CONSTANT, "return x * torch.tensor(0.5, device='cuda')", "return x * half"),
    "data": (
        Remedy.CONSTANT,
        "return x.new_tensor([i, 1.0])",
        f"return torch.tensor([i, 1.0]).pin_memory().{ASYNC}",
    ),
    "legacy": (
        Remedy.CONSTANT,
        "return torch.cuda.FloatTensor([i])",
        f"return torch.FloatTensor([i]).pin_memory().{ASYNC}",
    ),
    "list_index": (Remedy.INDEX, "return x[[0, 2]]", "return x[two]"),
    "last": (Remedy.INDEX, "return matrix[:, [-1]]", "return matrix[:, -1:]"),
    "set_number": (
        Remedy.FILL,
        "y = x.clone(); y[i] = 7.0; return y",
        "y = x.clone(); y[i].fill_(7.0); return y",
    ),
    "pageable": (Remedy.PIN, "return (host + i).cuda()", f"return (host + i).pin_memory().{ASYNC}"),
    "refilled_pageable": (
        Remedy.PIN,
        "return host.add_(0).to('cuda')",
        f"return host.add_(0).pin_memory().{ASYNC}",
    ),
    "into": (
        Remedy.PIN,
        "return x.clone().copy_(host + i)",
        "return x.clone().copy_((host + i).pin_memory(), non_blocking=True)",
    ),
    "loader": (
        Remedy.LOADER,
        "return [batch.cuda() + i for batch in DataLoader(host, 2)]",
        f"return [batch.{ASYNC} + i for batch in DataLoader(host, 2, pin_memory=True)]",
    ),
    "pinned_loader": (
        Remedy.NON_BLOCKING,
        "return [batch.cuda() + i for batch in DataLoader(host, 2, pin_memory=True)]",
        f"return [batch.{ASYNC} + i for batch in DataLoader(host, 2, pin_memory=True)]",
    ),
    "unchanged": (Remedy.REUSED, "return pinned.cuda()", f"return pinned.{ASYNC}"),
    "refilled": (
        Remedy.REUSED,
        "return staging.fill_(i).cuda()",
        f"return torch.empty(4, pin_memory=True).fill_(i).{ASYNC}",
    ),
    "scaler": (Remedy.FUSED, SCALED, SCALED),  # the change is in SET_UP
    "validation": (
        Remedy.VALIDATE,
        "return Normal(x, half).log_prob(x)",
        "return Normal(x, half, validate_args=False).log_prob(x)",
    ),
    "encoder": (
        Remedy.IS_CAUSAL,
        "return net.encoder(matrix, causal)",
        "return net.encoder(matrix, causal, is_causal=True)",
    ),
    "decoder": (
        Remedy.IS_CAUSAL,
        "return net.decoder(matrix, matrix, causal)",
        "return net.decoder(matrix, matrix, causal, tgt_is_causal=True)",
    ),
    "capture": (
        Remedy.CAPTURE,
        "with torch.cuda.graph(again := torch.cuda.CUDAGraph()):\n    y = x * 2\n"
        "again.replay(); return y.clone()",
        "graph.replay(); return doubled.clone()",
    ),
    "synchronize": (Remedy.REMOVE, "y = x + i; torch.cuda.synchronize(); return y", "return x + i"),
    "stream": (
        Remedy.REMOVE,
        "y = x + i; torch.cuda.current_stream().synchronize(); return y",
        "return x + i",
    ),
}
# These change what is advised for other waits, so they run apart.
APART = {
    "blocking": (Remedy.UNSET, "return x + i", "return x + i"),  # the change is in the environment
    "side": (
        f"{Remedy.PIN}. {Remedy.OTHER_STREAM}",
        "with torch.cuda.stream(side):\n    y = (host + i).cuda()\nreturn y",
        f"with torch.cuda.stream(side):\n    y = (host + i).pin_memory().{ASYNC}\n"
        "torch.cuda.current_stream().wait_stream(side); return y",
    ),
}
NO_REMEDY = {
    "save": "torch.save(x, io.BytesIO())",
    "load": "saved.seek(0); torch.load(saved)",
    "module": "torch.nn.Linear(2, 2).cuda()",
    "state": "layer.load_state_dict(torch.nn.Linear(2, 2).state_dict())",
    "scale": "scaler.get_scale()",
    "unique": "ids.unique()",
    "size": "torch.zeros(ids[1])",
    "equal": "torch.equal(x, x)",
    "svd": "torch.linalg.svd(matrix)",
    "event": "torch.cuda.current_stream().record_event().synchronize()",
    "library": "json.dumps(x, default=torch.Tensor.tolist)",
}
GUARDS_A_COPY = "landing.copy_(x, non_blocking=True); torch.cuda.synchronize(); landing.sum()"


def run_cases(folder, bodies, *, is_fixed=False, **environment):
    """Gives the run `results`, and for each case the `waits` in its lines."""
    source, case_at = f"IS_FIXED = {is_fixed}{SET_UP}CASES = {{}}\n", {}
    for name, body in bodies.items():
        first = source.count("\n")
        source += f"def case(i):\n{textwrap.indent(body, '    ')}\nCASES[{name!r}] = case\n"
        case_at |= {f"script.py:{n + 1}": name for n in range(first, source.count("\n"))}
    run = run_source(folder, source + LOOP, **environment)
    assert run.returncode == 0, run.stderr + run.stdout
    run.results = json.loads(run.stdout.splitlines()[0])
    run.waits = {
        name: [w for w in run.overall["waits"] if case_at.get(w["where"]) == name] for name in bodies
    }
    return run


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    bodies = {name: pair[1] for name, pair in PAIRS.items()}
    return run_cases(tmp_path_factory.mktemp("before"), bodies | NO_REMEDY)


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    bodies = {name: pair[1] for name, pair in APART.items()} | {"guard": GUARDS_A_COPY}
    return run_cases(tmp_path_factory.mktemp("apart"), bodies, CUDA_LAUNCH_BLOCKING="1")


@pytest.fixture(scope="module")
def after(tmp_path_factory):
    bodies = {name: pair[2] for name, pair in (PAIRS | APART).items()}
    return run_cases(tmp_path_factory.mktemp("after"), bodies, is_fixed=True)


def test_each_remedy_removes_its_wait_and_changes_nothing_else(before, apart, after):
    advised = {name: {w["remedy"] for w in before.waits[name]} for name in PAIRS}
    advised |= {name: {w["remedy"] for w in apart.waits[name]} for name in APART}
    advised["side"].remove(Remedy.UNSET)
    assert advised == {name: {pair[0]} for name, pair in (PAIRS | APART).items()}
    assert {name: waits for name, waits in after.waits.items() if waits} == {}
    assert "No race was found." in after.stdout and not after.overall["warnings"]
    assert after.results == {name: (before.results | apart.results)[name] for name in after.results}

    assert {name: {w["remedy"] for w in before.waits[name]} for name in NO_REMEDY} == {
        name: {None} for name in NO_REMEDY
    }
    assert [w["remedy"] for w in apart.waits["guard"] if w["cause"] == causes.ASKED] == [None]
    in_set_up = [w for w in before.overall["waits"] if int(w["where"].split(":")[1]) <= SET_UP.count("\n")]
    assert in_set_up and not any(w["remedy"] for w in in_set_up)


def test_every_remedy_has_a_pair():
    assert [each for each in Remedy if not any(each in pair[0] for pair in (PAIRS | APART).values())] == []


@pytest.mark.parametrize(
    ("copy", "stack", "remedy"),
    [
        ("HtoD (Pageable -> Device)", ["aten::to", "aten::copy_"], Remedy.PIN),
        ("HtoD (Pinned -> Device)", ["aten::to", "aten::copy_"], Remedy.REUSED),
        ("DtoH (Device -> Pageable)", ["aten::to", "aten::copy_"], Remedy.KEEP_TENSOR),
        ("HtoD (Pageable -> Device)", [], None),  # it may not be torch at all
        ("HtoD (Pageable -> Device)", ["torch/nn/modules/module.py(9): _apply", "aten::copy_"], None),
        ("DtoH (Device -> Pageable)", ["torch/serialization.py(9): save", "aten::copy_"], None),
        ("DtoH (Device -> Pinned)", ["train.py(9): step", "aten::item"], Remedy.KEEP_NUMBER),
        ("DtoH (Device -> Pinned)", ["aten::is_nonzero", "aten::item"], Remedy.CHOOSE),
        ("DtoH (Device -> Pinned)", ["torch/optim/adam.py(9): step", "aten::item"], None),
        ("DtoH (Device -> Pinned)", ["torch/amp/grad_scaler.py(9): <genexpr>", "aten::item"], Remedy.FUSED),
        ("DtoH (Device -> Pinned)", ["aten::index", "aten::nonzero"], Remedy.MASK),
    ],
)
def test_a_profile_gets_the_same_remedies(tmp_path, copy, stack, remedy):
    profile = Profile()
    for t in range(0, 4000, 1000):
        profile.launch(t, t + 10, t + 500)
        for depth, name in enumerate(stack):
            profile.add(
                "cpu_op" if "aten" in name else "python_function", name, t + 10 + depth, t + 600 - depth
            )
        profile.copy((t + 20, t + 25), (t + 500, t + 510), copy, n_bytes=4096)
        profile.call("cudaStreamSynchronize", t + 30, t + 520)
    assert {wait["remedy"] for wait in profile.report(tmp_path)["overall"]["waits"]} == {remedy}


@pytest.mark.full
def test_an_optimizer_that_cannot_be_fused_gets_no_such_advice(tmp_path):
    source = f"IS_FIXED = False{SET_UP}optimizer = torch.optim.RMSprop([weight])\n"
    run = run_source(tmp_path, source + f"for _ in range(20): {SCALED.partition('; return')[0]}")
    assert [w["remedy"] for w in run.overall["waits"] if w["cause"] == causes.SCALER] == [None]
