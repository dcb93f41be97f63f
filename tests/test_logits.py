"""Our logits against transformers', however the tokens are batched."""

import pytest
import torch

from streamscope.llama import Context, load
from support.checkpoints import load_on, reference_logits, relative_error, some_tokens, write_checkpoint
from support.devices import ALL, GPU, on

FP32_TOLERANCE = 1e-4
BATCHINGS = ["one batch", "micro-batches", "token by token"]
TEXT = (
    "A stream runs its operations one at a time, in order. The host puts kernels on it and returns at "
    "once, so the copy of the logits starts only when the last kernel is done. When the sampler asks for "
    "them, it has to wait, and a profiler bills that wait for the whole forward pass of the model. "
    "Removing the wait makes nothing faster; it only lets the host read numbers that are not there yet."
)


def all_logits(model, tokens, batching, launch="auto"):
    ctx = Context(model, n_ctx=len(tokens), n_ubatch=7 if batching == "micro-batches" else 512, launch=launch)
    if batching != "token by token":
        ctx.decode(tokens, outputs=[True] * len(tokens))
        return ctx.get_logits()
    rows = []
    for token in tokens:
        ctx.decode([token])
        rows.append(ctx.get_logits_ith(-1))
    return torch.stack(rows)


def worst_row(ours, reference):
    return max(map(relative_error, ours, reference))


@on(*ALL)
@pytest.mark.parametrize("batching", BATCHINGS)
def test_small_model_in_fp32(device, small, batching):
    tokens = some_tokens(8 if device.kind == "interpreter" else 78)  # the last micro-batch is a single token
    ours = all_logits(load_on(device, small), tokens, batching)
    assert worst_row(ours, reference_logits(small, tokens)) <= FP32_TOLERANCE


@on("cpu", GPU)
@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_is_no_worse_than_transformers_own(device, tmp_path, batching, dtype):
    folder, tokens = write_checkpoint(tmp_path, dtype), some_tokens(78)
    model = load_on(device, folder, dtype)
    exact = reference_logits(folder, tokens)
    theirs = relative_error(reference_logits(folder, tokens, dtype), exact)
    assert 0 < relative_error(all_logits(model, tokens, batching), exact) <= theirs


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "stated head size": {"head_dim": 20, "num_key_value_heads": 6},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    "llama3 rope": {"rope_parameters": LLAMA3_ROPE},
    "shards": {"shard_size": "100KB"},
}


@on("cpu", GPU)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_the_architecture(device, tmp_path, variant):
    folder, tokens = write_checkpoint(tmp_path, **VARIANTS[variant]), some_tokens(78)
    ours = all_logits(load_on(device, folder), tokens, "micro-batches")
    assert worst_row(ours, reference_logits(folder, tokens)) <= FP32_TOLERANCE


@on("cpu", "cuda-double", GPU)
def test_a_graph_gives_the_very_same_bits(device, small):
    model, tokens = load_on(device, small), some_tokens(12)
    eager, graph = (all_logits(model, tokens, "token by token", launch) for launch in ("eager", "graph"))
    assert torch.equal(eager, graph)


@pytest.fixture(scope="module")
def real_case(real_model):
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(str(real_model / "tokenizer.json")).encode(TEXT).ids
    exact = reference_logits(real_model, tokens)
    return tokens, exact, relative_error(reference_logits(real_model, tokens, torch.bfloat16), exact)


@pytest.mark.parametrize("batching", BATCHINGS)
def test_real_model_in_fp32(real_model, real_case, batching):
    tokens, exact, _ = real_case
    assert worst_row(all_logits(load(real_model, dtype="float32"), tokens, batching), exact) <= FP32_TOLERANCE


@pytest.mark.parametrize("batching", BATCHINGS)
def test_real_model_in_its_default_dtype(real_model, real_case, batching):
    tokens, exact, transformers_bf16_error = real_case
    error = relative_error(all_logits(load(real_model), tokens, batching), exact)
    assert error <= min(transformers_bf16_error, 0.02)
