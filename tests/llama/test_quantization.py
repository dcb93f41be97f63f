"""Quantized weights are llama.cpp's, to the bit, and the model computes with exactly those."""

import gc
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file

from streamscope.analysis.report import report
from streamscope.common.switches import Switches
from streamscope.llama import Context, load
from streamscope.llama.errors import CheckpointError
from streamscope.llama.loading.memory import weight_bytes
from streamscope.llama.quantization import quantize, restore
from streamscope.llama.weights import EMBEDDING, HEAD
from support.checkpoints import (
    edit_tensors,
    load_on,
    reference_logits,
    relative_error,
    some_tokens,
    through_gguf,
    write_checkpoint,
)
from support.devices import GPU, GPU_TILES, full, on
from support.recordings import opened

FP32_TOLERANCE = 1e-4


def awkward_rows():
    """Halves, the numbers just below them, ties for the largest magnitude in both orders, and zeros."""
    halves = torch.cat([torch.tensor([127.0]), torch.arange(-15, 16) + 0.5])
    ties = torch.linspace(-1, 1, 32)
    rows = [
        halves,
        torch.nextafter(halves, torch.tensor(0.0)).index_fill(0, torch.tensor(0), 127),
        ties,
        -ties,
    ]
    return torch.stack([*rows, halves.clamp(-8, 8), torch.zeros(32), ties * 1e-6, ties.abs() * 6e4])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("heights", [(1,), (64, 64), (5, 70, 3), (3000,)], ids=str)
def test_the_values_are_those_of_gguf(device, bits, heights):
    torch.manual_seed(0)
    for matrix in [torch.randn(sum(heights), 200).bfloat16(), awkward_rows().repeat(400, 2)[: sum(heights)]]:
        ours = quantize(matrix.split(heights), tuple(matrix.shape), bits, device)
        assert torch.equal(restore(ours), through_gguf(matrix, bits))


def restored_copy(folder, weights, tmp_path):
    """The checkpoint as llama.cpp would have it."""
    pytest.importorskip("gguf")
    path = shutil.copytree(folder, tmp_path / "restored") / "model.safetensors"
    matrices = {name: tensor for name, tensor in load_file(path).items() if tensor.dim() == 2}
    bits = {name: 4 if weights == "int4" and name not in (EMBEDDING, HEAD) else 8 for name in matrices}
    edit_tensors(path, {name: through_gguf(each, bits[name]).contiguous() for name, each in matrices.items()})
    return path.parent


def worst_error(model, reference_folder, tokens, **switches):
    """Over a long batch, a short one and single tokens."""
    ctx, rows = Context(model, n_ctx=len(tokens), **switches), []
    for batch in filter(None, [tokens[:-7], tokens[-7:-2], tokens[-2:-1], tokens[-1:]]):
        ctx.decode(batch, outputs=[True] * len(batch))
        rows += ctx.get_logits()
    return max(map(relative_error, rows, reference_logits(reference_folder, tokens)))


@on("cpu", GPU_TILES, full("interpreter"), full("cuda-double"), GPU)
@pytest.mark.parametrize(("weights", "fuse"), [("int8", False), ("int4", True)])
def test_logits_are_those_of_transformers_on_the_restored_weights(device, small, tmp_path, weights, fuse):
    model, tokens = (
        load_on(device, small, weights=weights),
        some_tokens(7 if device.kind == "interpreter" else 78),
    )
    assert worst_error(model, restored_copy(small, weights, tmp_path), tokens, fuse=fuse) <= FP32_TOLERANCE
    assert worst_error(model, small, tokens, fuse=fuse) > 10 * FP32_TOLERANCE


@pytest.mark.parametrize(("weights", "fuse"), [("int8", True), ("int4", False)])
def test_rounding_the_activations_costs_about_what_8_bit_weights_do(device, small, tmp_path, weights, fuse):
    """The model is in 16 bits, since fp32 never rounds them."""
    tokens, restored = some_tokens(78), restored_copy(small, weights, tmp_path)
    of_weights = worst_error(load_on(device, small, weights="int8"), small, tokens)
    assert (
        worst_error(load_on(device, small, torch.float16, weights), restored, tokens, fuse=fuse)
        < 1.5 * of_weights
    )


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.full
def test_the_real_model(real_model, tmp_path, weights):
    model = load(real_model, "cpu", "float32", weights=weights)
    assert worst_error(model, restored_copy(real_model, weights, tmp_path), some_tokens(20)) <= FP32_TOLERANCE


def test_a_tied_table_is_stored_once_and_the_bytes_are_the_packed_ones(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 128, "vocab_size": 320, "num_attention_heads": 6}
    folder = write_checkpoint(tmp_path / "model", tie_word_embeddings=True, **sizes)
    model = load(folder, "cpu", weights="int4")
    assert model.weights.head.weight is model.weights.embedding and model.weights.embedding.bits == 8
    assert model.weights.layers[0].down.weight.nbytes == 192 * 128 * 18 // 32
    with Context(model, trace=tmp_path / "run.jsonl") as ctx:
        ctx.decode([1])
        ctx.get_logits_ith(-1)
    recording = opened(tmp_path / "run.jsonl")
    packed = sum(weight_bytes(model.config, model.dtype, "int4").values())
    ran = [recording.table[index] for index in recording.tracks[0].ops]
    moved = sum(info.bytes for info in ran if info.family == "product")
    assert packed < moved < 1.1 * packed
    assert report(recording)["switches"][0]["values"]["weights"] == "int4"


def test_the_switch_keeps_the_cache_and_lets_go_of_the_old_weights(device, small):
    ctx = Context(load_on(device, small))
    ctx.decode(tokens := some_tokens(9))
    before, old = ctx.get_logits_ith(-1), weakref.ref(ctx.model.weights.embedding)

    def last_again(weights):
        ctx.switch(Switches(weights=weights))
        ctx.rewind(8)
        ctx.decode(tokens[8:])
        return relative_error(ctx.get_logits_ith(-1), before)

    assert 1e-3 < last_again("int8") < last_again("int4") < 0.5
    gc.collect()
    assert old() is None
    assert last_again("auto") < FP32_TOLERANCE


def test_a_wrong_name_is_refused_before_anything_is_fetched():
    with pytest.raises(ValueError, match="weights must be one of 'auto', 'int8', 'int4', not 'q4_0'"):
        load("nobody/nothing", weights="q4_0")


@pytest.mark.parametrize(("bits", "weight"), [(4, 1e6), (8, -1e7)])
def test_a_weight_that_overflows_its_scale_is_refused(device, bits, weight):
    with pytest.raises(CheckpointError, match=f"too large for {bits} bits.*--weights"):
        quantize([torch.full((1, 32), weight)], (1, 32), bits, device)


@pytest.mark.parametrize("damage", ["emptied", "removed", "replaced"])
def test_a_switch_is_refused_if_the_file_is_no_longer_the_same(small, tmp_path, damage):
    path = shutil.copytree(small, tmp_path / "model") / "model.safetensors"
    ctx = Context(load(path.parent, "cpu"))
    if damage == "replaced":
        edit_tensors(path, {EMBEDDING: torch.zeros(3, 3)})
    else:
        path.unlink() if damage == "removed" else path.write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        ctx.switch(Switches(weights="int8"))
    ctx.decode(tokens := some_tokens(3))
    assert relative_error(ctx.get_logits_ith(-1), reference_logits(small, tokens)[-1]) <= FP32_TOLERANCE
