"""One layer of each real model's shape, with the GPU's tiles: the very specializations that a GPU gets."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from transformers import LlamaConfig, LlamaForCausalLM

from streamscope.kernels.add import add
from streamscope.kernels.argmax import argmax
from streamscope.kernels.draw import draw, weigh
from streamscope.kernels.tiles import TILES
from streamscope.llama import Context
from streamscope.llama.loading.memory import weight_bytes
from streamscope.llama.loading.presets import PRESETS
from streamscope.llama.model import Model
from streamscope.llama.weights import expected_tensors, random_tensors, upload_weights
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Label, Launch
from support.checkpoints import relative_error, some_tokens
from support.devices import GPU, GPU_TILES, download, full, on, poisoned, run
from support.operations import cutting_off

LABEL = Label("test")
N_PROMPT, N_OUTPUTS = 67, 3  # more than one tile of tokens


def transformers_logits(config, tensors, tokens, dtype):
    rope = config.rope
    scaling = {
        "factor": rope.factor,
        "low_freq_factor": rope.low_freq_factor,
        "high_freq_factor": rope.high_freq_factor,
        "original_max_position_embeddings": rope.original_context,
    }
    theirs = LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.ffn_size,
        num_hidden_layers=config.n_layers,
        num_attention_heads=config.n_heads,
        num_key_value_heads=config.n_kv_heads,
        rms_norm_eps=config.norm_eps,
        max_position_embeddings=1 << 17,
        rope_parameters={
            "rope_type": rope.kind,
            "rope_theta": rope.theta,
            **(scaling if rope.factor > 1 else {}),
        },
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM.from_pretrained(None, config=theirs, state_dict=dict(tensors), dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([tokens]), logits_to_keep=N_OUTPUTS).logits[0].float()


@on(full(GPU_TILES), GPU)
@pytest.mark.parametrize("name", PRESETS)
def test_a_layer_and_the_head_are_no_worse_than_transformers_own(device, name):
    config = replace(PRESETS[name], n_layers=1, tied_embeddings=True)  # half the memory, and the same kernels
    dtype, source = device.choose_dtype(None, torch.bfloat16), random_tensors()
    if device.free_memory() < 1.2 * sum(weight_bytes(config, dtype).values()):
        pytest.skip("the device has too little memory")
    tensors = {key: source(key, shape).to(dtype) for key, shape in expected_tensors(config).items()}
    tokens = some_tokens(N_PROMPT + 1, vocab_size=config.vocab_size)
    exact = transformers_logits(config, tensors, tokens, torch.float32)
    their_error = relative_error(transformers_logits(config, tensors, tokens, dtype), exact)

    model = Model(
        config, upload_weights(config, lambda key, _: tensors[key], device, dtype), device, dtype, frozenset()
    )
    for fuse in (False, True):
        ctx = Context(model, n_ctx=len(tokens), fuse=fuse)
        ctx.decode(tokens[:-1], outputs=[i > N_PROMPT - N_OUTPUTS for i in range(N_PROMPT)])
        prompt_rows = ctx.get_logits()
        ctx.decode(tokens[-1:])
        assert 0 < relative_error(torch.cat([prompt_rows, ctx.get_logits()]), exact) <= their_error


@on(full(GPU_TILES), GPU)
@pytest.mark.parametrize("size", sorted({config.vocab_size for config in PRESETS.values()}))
def test_sampling_over_a_real_vocabulary(device, size):
    values, tiles = torch.randn(size, generator=torch.Generator().manual_seed(0)), TILES[device.kind]
    logits, weights = device.upload(values[None]), poisoned(device, (1, size), torch.float32)
    one = device.upload(torch.ones(1))
    token, position = (device.upload(torch.zeros(1, dtype=torch.int32)) for _ in range(2))
    run(
        device,
        argmax(LABEL, token, logits, tiles),
        weigh(LABEL, weights, logits, token, one, tiles),
        *cutting_off(device, weights, logits, 40, by_weight=False),
        *cutting_off(device, weights, logits, 0.5, by_weight=True),
        draw(LABEL, token, weights, one, position, position, tiles),
    )
    best = values.topk(40)
    kept = best.indices[: int((best.values.softmax(0).cumsum(0) < 0.5).sum()) + 1].tolist()
    assert download(device, weights).nonzero()[:, 1].tolist() == sorted(kept)
    assert download(device, token).item() in kept


# The device itself: it is worth something only if it catches what it claims to.


@triton.jit
def count_up_kernel(x_ptr):
    """Right only if the programs run in order."""
    i = tl.program_id(0) + 3 * (tl.program_id(1) + 4 * tl.program_id(2))
    tl.store(x_ptr + i + 1, tl.load(x_ptr + i) + 1)


@on(GPU_TILES)
def test_every_program_runs_and_not_in_order(device):
    x = torch.zeros(61, dtype=torch.int32)
    run(device, Launch(LABEL, count_up_kernel, (3, 4, 5), (x,)))
    assert x[1:].min() == 1
    assert x.max() < 10
    assert TILES[device.kind] == TILES["sm_90"]


@on(GPU_TILES)
def test_a_stray_access_is_still_caught(device):
    with pytest.raises(KernelFaultError):
        run(device, add(LABEL, torch.zeros(3000), torch.zeros(2999), TILES[device.kind]))
