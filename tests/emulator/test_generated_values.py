"""Programs drawn from torch's operations give plain CPU torch's values, where no missing wait is lucky."""

import random
import re
import warnings

import pytest
import torch

from support import lazy_device
from support.commands import streamscope
from support.devices import full

PRELUDE = """
import copy, pickle, torch
from torch.nn import functional as F

def start(seed, D):
    torch.set_default_dtype(torch.float32)
    drawn = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(seed)) * 3
    return [each.clone().to(D) for each in (drawn[0], drawn[1], drawn[2].long(), drawn[0] > 0)]

def gradient(function, x):
    (function(leaf := x.detach().double().requires_grad_()) * 2).sum().backward()
    return leaf.grad

def on_side_stream(function):
    if not torch.cuda.is_available():
        return function()
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with side:
        result = function()
    torch.cuda.current_stream().wait_stream(side)
    return result
"""
# In these, a and b are earlier tensors, and i and j are numbers from 0 to 3 that are on the device.
EXPRESSIONS = """
    a.T | a[1:] | a[::2] | a[:, None] | a[0] | a.diagonal() | a.expand(2, *a.shape) | a.reshape(-1)
    a.unfold(0, 2, 1) | a.clone() | a.flip(0) | a.roll(1) | a.tril() | a.repeat(1, 2) | torch.cat([a, b])
    torch.stack([a, b]) | F.pad(a, (1, 0)) | a.double() | a.half().float() | a.bool()
    a.clamp(-9, 9).nan_to_num().long() | a / 3 | a * 0.1 | a.view(torch.uint8)[:1] | a.sum(0) | a.cumsum(0)
    a.amax(-1) | a.argmax(0) | a.sort(stable=True)[1] | a.max(0)[0] | a.median() | a.var(0) | a.norm()
    a.double() @ b.double() | a.softmax(-1) | F.layer_norm(a, a.shape[-1:]) | F.max_pool2d(a[None], 2)
    F.gelu(a) | F.conv1d(a[None], b[..., None])
    F.scaled_dot_product_attention(a[None, None], b[None, None], b[None, None])[0, 0] | a[a > 0] | a.nonzero()
    a.unique() | a[[0, 2]] | a[i] | a[[i, j]] | a[:, [j, 1]] | a[i:] | a.narrow(0, i, 1) | a[i[None]]
    a.gather(0, i.expand(a.shape)) | a.index_select(0, j[None]) | a.take(i) | F.embedding(i, a)
    F.one_hot(i, 4) | a.repeat_interleave(j + 1) | torch.where(a > b, a, b) | a.masked_fill(b > 0, i)
    torch.full((4,), i, device=D) | torch.arange(i + 1, device=D) / 3 | torch.zeros_like(a) | a.new_ones(4)
    torch.eye(4, device=D) | torch.linspace(0, 1, 4, device=D) | a * torch.tensor(0.3)
    torch.LongTensor([i, j]).to(D) | torch.Tensor([[a.max(), j]]).to(D) | torch.tensor([a.sum(), i], device=D)
    a.new([j, 2]) | a + float(b.max()) | a + i.item() | a if b.sum() > 0 else b
    torch.tensor(a.tolist(), device=D) | a + torch.equal(a, b) | a.cpu().mul(2).to(D)
    torch.from_numpy(a.cpu().numpy() + 1).to(D, non_blocking=True) | torch.zeros(a.shape).copy_(a).to(D)
    copy.deepcopy(a) | pickle.loads(pickle.dumps(a)) | on_side_stream(lambda: a * 2) + 1
    torch.tensor(len(repr(a.bool()).split("True")), device=D)
    torch.mul(a, b, out=torch.empty(0, dtype=torch.result_type(a, b), device=D))
    torch.nonzero(a, out=i.new_empty(0)) | gradient(lambda x: x.sin() * b, a)
    gradient(lambda x: x[i].cpu().square(), a) | gradient(lambda x: x.cumprod(0), a)
"""
STATEMENTS = """
    a.zero_() | a.fill_(j) | a[i] = 1 | a[[i, j]] = 0 | a[b > 0] = 1 | a[0] = torch.ones(a.shape[1:])
    a.copy_(b.clone()) | a.index_fill_(0, i[None], 1) | a.scatter_(0, j.expand(a[:1].shape), 1)
    a.masked_fill_(b > 1, 0) | a.t_() | a.unsqueeze_(0) | torch._foreach_mul_([a], 2)
    a.data = b.to(a.dtype, copy=True) | a.set_(a.flip(0)) | torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)
"""
EXPRESSIONS, STATEMENTS = (re.split(r" \| |\n +", each.strip()) for each in (EXPRESSIONS, STATEMENTS))
if torch.__version__ < "2.13":  # under a mode it takes another formula, which puts NaN in other places
    EXPRESSIONS.remove("gradient(lambda x: x.cumprod(0), a)")
# And every elementwise method of one or two tensors that torch has.
for name in dir(torch.Tensor):
    op = getattr(torch.ops.aten, name, None) if name[0] != "_" and name != "name" else None
    for overload in (getattr(op, each) for each in ("default", "Tensor") if op and each in op.overloads()):
        needed = [str(each.type) for each in overload._schema.arguments if not each.has_default_value()]
        if torch.Tag.pointwise in overload.tags and needed in (["Tensor"], ["Tensor"] * 2):
            call = f"a.{name}({'b.clone()' * (len(needed) - 1)})"
            (STATEMENTS if name.endswith("_") else EXPRESSIONS).append(call)


def draw_program(seed, used):
    """Its lines, and its tensors at the end. A line that plain torch refuses is drawn again."""
    chance, names, lines = random.Random(seed), {"D": "cpu"}, [f"t = start({seed}, D)"]
    exec(PRELUDE + lines[0], names)
    while len(lines) < 25:
        t, is_statement = names["t"], chance.random() < 0.3
        templates = STATEMENTS if is_statement else EXPRESSIONS
        fresh = [each for each in templates if each not in used]
        template = chance.choice(fresh if fresh and chance.random() < 0.5 else templates)
        a, b, c = (f"t[{chance.randrange(len(t))}]" for _ in range(3))
        values = {"a": a, "b": b, "i": f"(({c} > 0).sum() % 4)", "j": f"(({b} < 1).sum() % 4)"}
        code = re.sub(r"(?<!\.)\b[abij]\b", lambda found, values=values: values[found[0]], template)
        line = code if is_statement else f"t.append({code})"
        if is_statement and 0 in eval(a, names).stride():
            continue  # the result of writing to an expanded tensor is not defined
        try:
            exec(line, names | {"t": [each.clone() for each in t]})
            exec(line, names)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if type(t[-1]) is not torch.Tensor or t[-1].numel() > 1000 or t[-1].is_complex():
            t.pop()
        else:
            lines.append(line)
            used.add(template)
    return lines, names["t"]


@pytest.mark.parametrize("seeds", [range(80), full(range(80, 1000))], ids=["80", "920 more"])
def test_generated_programs_give_the_cpus_values(tmp_path, seeds):
    used = set()
    with warnings.catch_warnings(action="ignore"):
        try:
            programs = [draw_program(seed, used) for seed in seeds]
        finally:
            torch.set_default_dtype(torch.float32)
    assert len(used) > 0.95 * len(EXPRESSIONS + STATEMENTS) > 250
    source = [PRELUDE, "D, results = 'cuda', []"]
    for lines, _ in programs:
        source += [
            *lines,
            "assert all(each.is_cuda for each in t)",
            "results.append([each.cpu() for each in t])",
        ]
    (script := tmp_path / "script.py").write_text(
        "\n".join([*source, f"torch.save(results, {str(tmp_path / 'results')!r})"])
    )
    run = streamscope("run", "--device", "cpu", lazy_device.__file__, script)
    assert run.returncode == 0, run.stderr[-2000:] + run.stdout[-2000:]
    for (lines, wanted), got in zip(programs, torch.load(tmp_path / "results"), strict=True):
        message = lambda text, lines=lines: "\n".join([*lines, text])  # noqa: E731
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, msg=message)


@pytest.mark.full
def test_a_missing_wait_reads_poison(tmp_path):
    source = "import time, torch\nhost = torch.ones(1, dtype=torch.uint8).cuda().to('cpu', non_blocking=True)"
    (script := tmp_path / "script.py").write_text(f"{source}\ntime.sleep(0.2)\nprint(host.item())")
    run = streamscope("run", "--device", "cpu", lazy_device.__file__, script)
    assert (run.returncode, run.stdout.split()[0]) == (1, str(lazy_device.POISON))
