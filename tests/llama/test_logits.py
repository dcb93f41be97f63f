"""Our logits against transformers', however the tokens are batched."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from streamscope.llama import Context, load
from streamscope.llama.kv_cache import frequencies
from streamscope.llama.loading.config import parse_config
from streamscope.llama.weights import EMBEDDING, HEAD
from support.checkpoints import (
    SMALL,
    edit_json,
    edit_tensors,
    load_on,
    reference_logits,
    relative_error,
    some_tokens,
    write_checkpoint,
)
from support.devices import ALL, GPU, full_after, on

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
    "head size 100": {"hidden_size": 200, "num_attention_heads": 2},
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


def assert_as_in_transformers(device, folder, reference=None):
    tokens = some_tokens(78)
    ours = all_logits(load_on(device, folder), tokens, "micro-batches")
    assert worst_row(ours, reference_logits(reference or folder, tokens)) <= FP32_TOLERANCE


@pytest.fixture
def folder(small, tmp_path):
    return shutil.copytree(small, tmp_path / "model")


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 700, "rope_scaling": None},
        {"rope_theta": 700, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 500.0, "rope_scaling": {k: v for k, v in LLAMA3_ROPE.items() if k != "rope_theta"}},
    ],
    ids=["no keys", "theta", "linear", "llama3"],
)
def test_the_old_layout_of_a_config(device, folder, rope):
    edit_json(folder / "config.json", ["rope_parameters", "head_dim", "dtype"], torch_dtype="float32", **rope)
    assert_as_in_transformers(device, folder)


def test_the_oldest_checkpoints_have_no_kv_head_count_and_keep_rotary_tensors(device, tmp_path):
    folder = write_checkpoint(tmp_path, head_dim=20, num_key_value_heads=6)
    edit_json(folder / "config.json", ["num_key_value_heads"], architectures=["LLaMAForCausalLM"])
    edit_tensors(
        folder / "model.safetensors", {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(10)}
    )
    assert_as_in_transformers(device, folder)


@pytest.mark.parametrize(("factor", "head_dim"), [(8.0, 128), (32.0, 64)])
def test_llama_3s_frequencies_themselves(factor, head_dim):
    """At the real sizes, a short text cannot tell one factor from another."""
    rope = LLAMA3_ROPE | {"rope_theta": 5e5, "factor": factor, "original_max_position_embeddings": 8192}
    values = SMALL | {"rope_parameters": rope, "head_dim": head_dim, "max_position_embeddings": 131072}
    ours = frequencies(parse_config(values | {"model_type": "llama"}, "config").rope, head_dim)
    torch.testing.assert_close(ours, LlamaRotaryEmbedding(LlamaConfig(**values)).inv_freq, rtol=1e-6, atol=0)


@pytest.mark.parametrize("stored", ["both", "only the head", "two that differ"])
def test_the_other_layouts_of_tied_embeddings(device, folder, tmp_path, stored):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    path = folder / "model.safetensors"
    if stored != "two that differ":
        edit_tensors(path, {HEAD: load_file(path)[EMBEDDING]})
    reference = shutil.copytree(folder, tmp_path / "reference")
    if stored == "only the head":
        edit_tensors(path, {EMBEDDING: None})
    assert_as_in_transformers(device, folder, reference)
    weights = load_on(device, folder).weights
    assert (weights.head.weight is weights.embedding) == (stored != "two that differ")


def test_only_what_the_index_lists_is_loaded(device, small, tmp_path):
    folder = write_checkpoint(tmp_path, shard_size="100KB")
    shard_of = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    for shard in set(shard_of.values()) - {shard_of[HEAD]}:
        edit_tensors(folder / shard, {HEAD: torch.zeros(301, 72)})
    shutil.copy(folder / shard_of[EMBEDDING], folder / "stray.safetensors")
    edit_tensors(folder / "stray.safetensors", {EMBEDDING: torch.zeros(301, 72), "other": torch.ones(1)})
    assert_as_in_transformers(device, folder, small)


def test_mistral_up_to_its_window_and_no_further(device, folder):
    edit_json(
        folder / "config.json", model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=78
    )
    assert_as_in_transformers(device, folder)
    with pytest.raises(ValueError, match="sliding window is 78"):
        Context(load_on(device, folder)).decode(some_tokens(79))
    edit_json(folder / "config.json", sliding_window=None)
    Context(load_on(device, folder)).decode(some_tokens(79))


@on("cpu", GPU)
def test_fp16_survives_a_norm_input_whose_square_it_cannot_hold(device, folder):
    path, tokens = folder / "model.safetensors", some_tokens(78)
    edit_tensors(path, {EMBEDDING: load_file(path)[EMBEDDING] * 2000})
    exact = reference_logits(folder, tokens)
    theirs = relative_error(reference_logits(folder, tokens, torch.float16), exact)
    assert (
        relative_error(all_logits(load_on(device, folder, torch.float16), tokens, "one batch"), exact)
        <= theirs
    )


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


@pytest.mark.parametrize("batching", full_after(1, BATCHINGS))
def test_real_model_in_fp32(real_model, real_case, batching):
    tokens, exact, _ = real_case
    assert worst_row(all_logits(load(real_model, dtype="float32"), tokens, batching), exact) <= FP32_TOLERANCE


@pytest.mark.parametrize("batching", full_after(1, BATCHINGS))
def test_real_model_in_its_default_dtype(real_model, real_case, batching):
    tokens, exact, transformers_bf16_error = real_case
    error = relative_error(all_logits(load(real_model), tokens, batching), exact)
    assert error <= min(transformers_bf16_error, 0.02)
