"""Each kernel against a float64 reference, at awkward sizes, into outputs filled with NaN."""

import pytest
import torch

from streamscope.kernels.add import add
from streamscope.kernels.bandwidth import read_memory
from streamscope.kernels.decode_attention import Partials, merge_attention, split_attention
from streamscope.kernels.embedding import embedding
from streamscope.kernels.flash_attention import flash_attention
from streamscope.kernels.fused import NormProduct, fused_norm, fused_rope, fused_swiglu
from streamscope.kernels.integer_matmul import Rounded, integer_matmul, round_to_bytes
from streamscope.kernels.kv_cache import LayerCache
from streamscope.kernels.matmul import matmul
from streamscope.kernels.matvec import matvec
from streamscope.kernels.mean_pool import mean_pool
from streamscope.kernels.quantized_embedding import quantized_embedding
from streamscope.kernels.quantized_matmul import quantized_matmul
from streamscope.kernels.quantized_matvec import quantized_matvec
from streamscope.kernels.rmsnorm import rmsnorm
from streamscope.kernels.rope import rope
from streamscope.kernels.swiglu import swiglu
from streamscope.kernels.tiles import MatmulTile, tiles_for
from streamscope.llama.quantization import quantize, restore
from streamscope.runtime.launch import Label
from support.devices import GPU_TILES, download, full, poisoned, run

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
LABEL = Label("test")

pytestmark = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        *(("cpu", dtype) for dtype in (FP32, BF16)),
        full("cpu", FP16),
        full("cpu-checked", BF16),
        (GPU_TILES, BF16),
        *(full(GPU_TILES, dtype) for dtype in (FP32, FP16)),
        *(full(f"cpu-as-{other}", BF16) for other in ("sm_75", "sm_86")),
        ("interpreter", FP32),
        full("cuda-double", BF16),  # which also compiles each for a GPU
        *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (FP32, BF16, FP16)),
    ],
    indirect=["device"],
    ids=str,
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def tiles(device, dtype):
    return tiles_for(device.architecture, dtype)


def random(device, dtype, *shape, scale=1.0):
    """A tensor on the device, and exactly the same numbers in float64."""
    values = (torch.randn(shape) * scale).to(dtype)
    return device.upload(values), values.double()


def random_matrix(device, dtype, bits, n, k, scale=1.0):
    if not bits:
        return random(device, dtype, n, k, scale=scale)
    matrix = quantize([torch.randn(n, k) * scale], (n, k), bits, device)
    on_host = matrix._replace(words=download(device, matrix.words), scales=download(device, matrix.scales))
    return matrix, restore(on_host).double()


def integer(device, *values):
    return device.upload(torch.tensor(values, dtype=torch.int32))


def assert_matches(device, ours, reference, roundings=1):
    """Allows fp32's error of summation, and this many roundings to the result's own dtype."""
    rounding = roundings * torch.finfo(ours.dtype).eps / 2
    size = float(reference.nan_to_num().abs().max())
    atol = size * (4e-6 + (rounding if roundings > 1 else 0)) + torch.finfo(ours.dtype).tiny
    torch.testing.assert_close(
        download(device, ours).double(), reference, rtol=rounding, atol=atol, equal_nan=True
    )


@pytest.mark.parametrize("shape", [(1, 1), (3, 577), (5, 1024)])
def test_add(device, dtype, tiles, shape):
    (x, x64), (delta, delta64) = random(device, dtype, *shape), random(device, dtype, *shape)
    run(device, add(LABEL, x, delta, tiles))
    assert_matches(device, x, x64 + delta64)


def test_the_ceilings_kernel_reads_every_element(device, dtype, tiles):
    x, sums = torch.randint(1, 1000, (3, 4096), dtype=torch.int32), integer(device, 0, 0, 0)
    run(device, read_memory(sums, device.upload(x), 64))
    assert download(device, sums).tolist() == x.sum(1).tolist()


@pytest.mark.parametrize("width", [5, 1100])
def test_embedding(device, dtype, tiles, width):
    (table, table64), ids = random(device, dtype, 11, width), [10, 0, 3, 3]
    out = poisoned(device, (4, width), FP32)
    run(device, embedding(LABEL, out, table, integer(device, *ids), tiles))
    assert torch.equal(download(device, out).double(), table64[ids])


def test_quantized_embedding(device, dtype, tiles):
    (table, table64), ids = random_matrix(device, dtype, 8, 131, 1100), [130, 0, 67, 67]
    out = poisoned(device, (4, 1100), FP32)
    run(device, quantized_embedding(LABEL, out, table, integer(device, *ids), tiles))
    assert torch.equal(download(device, out).double(), table64[ids])


@pytest.mark.parametrize(("width", "scale"), [(1, 1.0), (576, 300.0), (128, 1e-3)])
def test_rmsnorm(device, dtype, width, scale):
    (x, x64), (weight, weight64) = random(device, dtype, 3, width, scale=scale), random(device, dtype, width)
    out = poisoned(device, (3, width), dtype)
    run(device, rmsnorm(LABEL, out, x, weight, 1e-5))
    assert_matches(device, out, x64 / (x64.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight64)


@pytest.mark.parametrize(
    ("product", "bits", "m", "n", "k", "has_epilogue"),
    [
        (matvec, 0, 1, 1, 1, False),
        (matvec, 0, 1, 131, 1201, True),
        (matvec, 0, 1, 64, 576, False),
        (matmul, 0, 2, 3, 5, False),
        (matmul, 0, 7, 131, 601, True),
        (matmul, 0, 27, 131, 601, True),
        (matmul, 0, 67, 131, 601, True),
        (matmul, 0, 128, 64, 128, False),
        (quantized_matvec, 8, 1, 3, 5, False),
        (quantized_matvec, 4, 1, 131, 1201, True),
        (quantized_matmul, 8, 5, 131, 72, False),
        (quantized_matmul, 4, 67, 131, 601, True),
    ],
)
def test_matrix_product(device, dtype, tiles, product, bits, m, n, k, has_epilogue):
    (x, x64), (weight, weight64) = random(device, dtype, m, k), random_matrix(device, dtype, bits, n, k)
    bias, bias64 = random(device, dtype, n) if has_epilogue else (None, 0)
    residual, residual64 = random(device, FP32, m, n) if has_epilogue else (None, 0)
    out = poisoned(device, (m, n), FP32)
    run(device, product(LABEL, out, x, weight, tiles, bias, residual))
    assert_matches(device, out, x64 @ weight64.T + bias64 + residual64)


@pytest.mark.parametrize(("bits", "m", "n", "k"), [(8, 7, 131, 72), (4, 67, 131, 601)])
def test_integer_product(device, dtype, tiles, bits, m, n, k):
    (weight, weight64), (bias, bias64) = random_matrix(device, dtype, bits, n, k), random(device, dtype, n)
    x, rounded, out = torch.randn(m, k), Rounded.allocate(device.empty, m, k), poisoned(device, (m, n), FP32)
    x[1], x[2, 40], x[3, 5] = 0, torch.nan, torch.inf
    product = integer_matmul(LABEL, out, rounded, weight, MatmulTile(64, 64, 32), bias)
    run(device, round_to_bytes(LABEL, rounded, device.upload(x)), product)

    integers, scales, _ = (download(device, each).double() for each in rounded)
    restored = (integers.view(-1, 32) * scales[:, None]).view(m, -1)[:, :k]
    assert ((restored - x).abs()[4:] <= 0.501 * scales.view(m, -1).repeat_interleave(32, 1)[4:, :k]).all()
    assert (integers.view(m, -1, 32)[4:].abs().amax(-1) == 127).all()
    assert download(device, out)[2:4].isnan().all()
    assert_matches(device, out, restored @ weight64.T + bias64)


@pytest.mark.parametrize(("width", "scale"), [(7, 1.0), (1100, 40.0)])
def test_swiglu(device, dtype, tiles, width, scale):
    gate_up, gate_up64 = random(device, FP32, 3, 2 * width, scale=scale)
    out = poisoned(device, (3, width), dtype)
    run(device, swiglu(LABEL, out, gate_up, tiles))
    gate, up = gate_up64.chunk(2, dim=-1)
    assert_matches(device, out, torch.nn.functional.silu(gate) * up)


def test_mean_pool_over_micro_batches(device, dtype, tiles):
    x, x64 = random(device, dtype, 8, 600)
    mean, size = poisoned(device, (600,), FP32), integer(device, 8)
    for start, end in [(0, 5), (5, 6), (6, 8)]:
        run(device, mean_pool(LABEL, mean, x[start:end], integer(device, start), size, tiles))
    assert_matches(device, mean, x64.mean(0))


def normed_product(device, dtype, m, n, k, bits=0):
    """The arguments of a fused kernel's norm and product, and the product."""
    (x, x64), (norm, norm64) = random(device, FP32, m, k, scale=300.0), random(device, dtype, k)
    weight, weight64 = random_matrix(device, dtype, bits, n, k, scale=k**-0.5)
    bias, bias64 = random(device, dtype, n)
    normed = x64 / (x64.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm64
    if m > 1:
        (x, normed), norm = random(device, dtype, m, k), None
    return NormProduct(x, norm, 1e-5, weight, bias), normed @ weight64.T + bias64


@pytest.mark.parametrize(
    ("m", "width", "k", "bits"),
    [(1, 131, 601, 0), (1, 1, 3, 0), (3, 9, 72, 0), (67, 100, 72, 0), (1, 131, 601, 8), (67, 128, 72, 4)],
)
def test_fused_swiglu(device, dtype, tiles, m, width, k, bits):
    arguments, product = normed_product(device, dtype, m, 2 * width, k, bits)
    out = poisoned(device, (m, width), dtype)
    run(device, fused_swiglu(LABEL, out, arguments, tiles))
    gate, up = product.chunk(2, dim=-1)
    assert_matches(
        device, out, torch.nn.functional.silu(gate) * up, roundings=2
    )  # the input, then the result


def test_fused_norm(device, dtype, tiles):
    arguments, product = normed_product(device, dtype, 1, 2 * 67, 72)
    out = poisoned(device, (1, 2 * 67), dtype)
    run(device, fused_norm(LABEL, out, arguments, tiles))
    assert_matches(device, out, product, roundings=2)


@pytest.mark.parametrize("kind", ["plain", "fused", "head norm"])
@pytest.mark.parametrize(
    ("n_tokens", "n_heads", "n_kv_heads", "head_dim"), [(1, 1, 1, 2), (1, 6, 2, 100), (5, 6, 2, 100)]
)
def test_rope_rotates_and_writes_only_its_own_cells(
    device, dtype, tiles, n_tokens, n_heads, n_kv_heads, head_dim, kind
):
    first_cell, position, half = 20, 7, head_dim // 2
    qkv, qkv64 = random(device, FP32, n_tokens, n_heads + 2 * n_kv_heads, head_dim)
    angles = torch.rand(20, half) * 6
    q = poisoned(device, (n_tokens, n_heads, head_dim), dtype)
    keys, values = (poisoned(device, (n_kv_heads, 40, head_dim), dtype) for _ in range(2))
    cache = LayerCache(keys, values, integer(device, first_cell), integer(device, position))
    tables, roundings = (device.upload(angles.cos()), device.upload(angles.sin())), 1 + (kind == "fused")
    if kind == "fused":
        arguments, product = normed_product(device, dtype, n_tokens, qkv64[0].numel(), 77)
        run(device, fused_rope(LABEL, q, cache, arguments, *tables, tiles))
        qkv64 = product.view(qkv64.shape)
    elif kind == "head norm":
        norm, norm64 = random(device, dtype, 2, head_dim)
        run(device, rope(LABEL, q, cache, qkv, *tables, norm, 1e-6))
        for heads, scale in zip(qkv64.split([n_heads, n_kv_heads, n_kv_heads], 1), norm64, strict=False):
            heads *= (heads.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * scale
    else:
        run(device, rope(LABEL, q, cache, qkv, *tables))

    turns = torch.exp(1j * angles[position : position + n_tokens, None].double())
    pairs = torch.complex(qkv64[..., :half], qkv64[..., half:]) * turns
    rotated = torch.cat([pairs.real, pairs.imag], dim=-1)
    assert_matches(device, q, rotated[:, :n_heads], roundings)
    for ours, written in [(keys, rotated[:, n_heads:-n_kv_heads]), (values, qkv64[:, -n_kv_heads:])]:
        expected = torch.full(ours.shape, torch.nan, dtype=torch.float64)
        expected[:, first_cell + position :][:, :n_tokens] = written.transpose(0, 1)
        assert_matches(device, ours, expected, roundings)


def attention_case(device, dtype, n_tokens, position, n_heads, n_kv_heads, head_dim, scale=1.0):
    """Queries, a cache that is NaN outside the sequence, and the right answer."""
    first_cell, length = 3, position + n_tokens
    q, q64 = random(device, dtype, n_tokens, n_heads, head_dim, scale=scale)
    stored = torch.full((2, n_kv_heads, first_cell + length + 2, head_dim), torch.nan, dtype=dtype)
    used = stored[:, :, first_cell : first_cell + length]
    used.copy_(torch.randn(used.shape) * scale)
    cache = LayerCache(*map(device.upload, stored), integer(device, first_cell), integer(device, position))

    keys, values = used.double().repeat_interleave(n_heads // n_kv_heads, dim=1)
    scores = torch.einsum("thd,hkd->htk", q64, keys) / head_dim**0.5
    is_future = torch.arange(length) > position + torch.arange(n_tokens)[:, None]
    return (
        q,
        cache,
        torch.einsum("htk,hkd->thd", scores.masked_fill(is_future, -torch.inf).softmax(-1), values),
    )


HEADS = [(6, 2, 12), (2, 2, 100), (9, 3, 64)]


@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize(("n_tokens", "position"), [(2, 0), (70, 0), (33, 150)])
def test_flash_attention(device, dtype, tiles, heads, n_tokens, position):
    q, cache, expected = attention_case(device, dtype, n_tokens, position, *heads)
    out = poisoned(device, q.shape, dtype)
    run(device, flash_attention(LABEL, out, q, cache, tiles))
    assert_matches(device, out, expected, roundings=2)  # the softmax weights, then the result


def decode_attention(device, dtype, tiles, q, cache):
    _, n_heads, head_dim = q.shape
    slices = (n_heads, tiles.attention_splits)
    partials = Partials(*(poisoned(device, shape, FP32) for shape in [(*slices, head_dim), slices, slices]))
    out = poisoned(device, q.shape, dtype)
    run(device, split_attention(LABEL, partials, q, cache, tiles), merge_attention(LABEL, out, partials))
    return out


@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("position", [0, 63, 64, 300, 1100])
def test_decode_attention(device, dtype, tiles, heads, position):
    q, cache, expected = attention_case(device, dtype, 1, position, *heads)
    assert_matches(device, decode_attention(device, dtype, tiles, q, cache), expected, roundings=2)


def test_attention_survives_scores_that_overflow_fp16(device, dtype, tiles):
    q, cache, expected = attention_case(device, dtype, 1, 200, 9, 3, 64, scale=100.0)
    assert_matches(device, decode_attention(device, dtype, tiles, q, cache), expected, roundings=2)
