"""`kernel[grid](...)` with no GPU."""

import pytest
import torch
import triton
import triton.language as tl

from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.plain_launch import captured_launches, enable_plain_launches

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton launches by itself")


@pytest.fixture(autouse=True)
def _enabled():
    with captured_launches():  # its end puts Triton back as it was
        assert enable_plain_launches() == torch.device("cpu")
        yield


@triton.jit
def scale(x_ptr, BLOCK: tl.constexpr, n, stride=1, FACTOR: tl.constexpr = 2):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + offs * stride, tl.load(x_ptr + offs * stride, mask=offs < n) * FACTOR, mask=offs < n)


def by_block(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


@pytest.mark.parametrize("grid", [(3,), [3, 1], by_block], ids=["tuple", "list", "function"])
def test_grids_keywords_defaults_and_gpu_options(grid):
    x = torch.arange(10.0)
    scale[grid](x, n=10, BLOCK=4, num_warps=8, num_stages=3, enable_fp_fusion=False)
    assert x.tolist() == list(range(0, 20, 2))


def test_a_strided_view_and_an_empty_grid():
    x = torch.ones(3, 2)
    scale[(0,)](x, 4, 6)
    scale[(1,)](x[:, 1], 4, 3, x.stride(0))
    assert x.tolist() == [[1, 2]] * 3


def test_autotune_takes_the_first_config_and_heuristics_apply():
    configs = [triton.Config({"FACTOR": 3}, num_warps=2), triton.Config({"FACTOR": 5})]
    tuned = triton.autotune(configs, key=["n"])(triton.heuristics({"BLOCK": lambda args: 4})(scale))
    x = torch.ones(10)
    tuned[by_block](x, n=10)
    assert x.tolist() == [3] * 10


@triton.jit
def fill(x_ptr, shape_and_value, n: tl.int64):
    shape, value = shape_and_value
    tl.store(x_ptr + shape[0] * shape[1] - 1, value * (n << 32))


def test_tuples_and_annotations():
    x = torch.zeros(6)
    fill[(1,)](x, ((2, 3), 0.5), n=4)
    assert x.tolist() == [0, 0, 0, 0, 0, 2**33]


def test_a_fault_names_its_place_and_later_launches_still_run():
    with pytest.raises(
        KernelFaultError, match=r"^scale faulted at .*py:\d+: a load outside x_ptr.*offset 10"
    ):
        scale[(3,)](torch.ones(10), 4, 11)
    x = torch.ones(10)
    scale[(3,)](x, 4, 10)
    assert x.sum() == 20


@pytest.mark.parametrize(
    ("grid", "keywords", "message"),
    [
        (3, {"n": 10}, "a grid is a tuple of whole numbers"),
        ((10 / 4,), {"n": 10}, "a grid is a tuple of whole numbers"),
        ((1, 1, 1, 1), {"n": 10}, "one to three"),
        ((2**32,), {"n": 10}, "more programs than can be numbered"),
        ((2**30, 2**30, 2**30), {"n": 10}, "more programs than can be numbered"),
        ((3,), {}, "missing a required argument: 'n'"),
        ((3,), {"n": 10, "warps": 4}, "unexpected keyword argument 'warps'"),
        ((3,), {"n": "10"}, "n is of type str"),
    ],
)
def test_a_bad_launch_is_refused(grid, keywords, message):
    with pytest.raises(ValueError, match=message):
        scale[grid](torch.ones(10), BLOCK=4, **keywords)


def test_a_captured_launch_does_not_run():
    x = torch.ones(10)
    with captured_launches() as launches:
        scale[by_block](x, 4, 10, num_warps=2)
    assert [(each.kernel, each.grid, each.num_warps) for each in launches] == [(scale, (3,), 2)]
    assert x.sum() == 10
    scale[by_block](x, 4, 10)
    assert x.sum() == 20
