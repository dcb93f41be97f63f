"""The cpu compiler leaves out the rows of a tile that are never stored, and only those."""

import pytest
import torch
import triton
import triton.language as tl

from streamscope.runtime.launch import Label, Launch
from support.devices import on, run

_ROWS, _WIDTH, _STEPS = 32, 16, 3


@triton.jit
def product(out_ptr, extra_ptr, x_ptr, w_ptr, n_rows, ALSO: tl.constexpr):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 16)[None, :]
    acc, mask = tl.zeros((32, 16), dtype=tl.float32), rows < n_rows
    for k in range(0, 48, 16):
        x = tl.load(x_ptr + rows * 48 + k + columns)
        w = tl.load(w_ptr + (k + tl.arange(0, 16)[:, None]) * 16 + columns)
        acc += 2 * tl.dot(x, w, input_precision="ieee")
    out = acc - tl.max(acc, axis=1)[:, None]
    if ALSO == "sum of all rows":
        out += tl.sum(acc, axis=0)[None, :]
    elif ALSO == "transposed":
        tl.store(extra_ptr + tl.arange(0, 16)[:, None] * 32 + tl.arange(0, 32)[None, :], tl.trans(acc))
    elif ALSO == "one more row":
        tl.store(extra_ptr + rows * 16 + columns, acc, mask=rows < n_rows + 1)
    elif ALSO == "the other rows":
        tl.store(extra_ptr + rows * 16 + columns, acc, mask=rows >= n_rows)
    tl.store(out_ptr + rows * 16 + columns, out, mask=mask)


def launch_of(n_rows, also):
    chance = torch.Generator().manual_seed(n_rows % 100)
    shapes = (_ROWS, _STEPS * _WIDTH), (_STEPS * _WIDTH, _WIDTH)
    x, w = (torch.randint(-4, 5, shape, generator=chance).float() for shape in shapes)
    out, extra = torch.zeros(2, _ROWS, _WIDTH)
    return Launch(Label("test"), product, (1,), (out, extra, x, w, n_rows), {"ALSO": also})


@on("cpu", "cpu-checked")
@pytest.mark.parametrize("also", ["", "sum of all rows", "transposed", "one more row", "the other rows"])
def test_every_row_that_something_needs_is_computed(device, also):
    for n_rows in (-3, 0, 2, 5, 6, 7, 20, 31, 32, 1000):
        run(device, launch := launch_of(n_rows, also))
        out, extra, x, w, _ = launch.args
        acc, rows = 2 * x @ w, torch.arange(_ROWS)[:, None]
        expected = acc - acc.amax(1, keepdim=True) + (acc.sum(0) if also == "sum of all rows" else 0)
        assert out.equal(expected * (rows < n_rows))
        extras = {
            "transposed": acc.T.reshape(acc.shape),
            "one more row": acc * (rows <= n_rows),
            "the other rows": acc * (rows >= n_rows),
        }
        assert extra.equal(extras.get(also, 0 * acc))


@pytest.mark.parametrize(("also", "is_cut"), [("", True), ("sum of all rows", False)])
def test_the_product_stops_at_the_last_row_that_is_stored(device, also, is_cut):
    c = device._prepare_kernel(launch_of(20, also)).listings()["C"]
    assert ("dot(used_rows" in c, "dot(32," in c) == (is_cut, not is_cut)


@triton.jit
def name_used_twice(out_ptr, w_ptr, n_rows, n_steps):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 16)[None, :]
    for step in range(n_steps):
        t = out_ptr + step
        tl.store(t, 0.0)
    acc, mask = tl.load(out_ptr + rows * 16 + columns), rows < n_rows
    if n_steps > 2:
        w = tl.load(w_ptr + tl.arange(0, 16)[:, None] * 16 + columns)
        t = tl.dot(acc, w, input_precision="ieee")
        acc = t * 2
    tl.store(out_ptr + rows * 16 + columns, acc, mask=mask)


def test_a_name_in_one_block_does_not_matter_to_another(device):
    launch = Launch(Label("test"), name_used_twice, (1,), (torch.ones(32, 16), torch.ones(16, 16), 5, 3))
    assert "dot(used_rows" in device._prepare_kernel(launch).listings()["C"]
