"""Qwen2, Qwen2.5 and Qwen3, as generated checkpoints, against transformers."""

import pytest
from tokenizers import pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, Qwen2Tokenizer

from streamscope.llama import Context, Sampler, load_tokenizer
from streamscope.llama.loading.config import parse_config
from support.checkpoints import (
    SMALL,
    load_on,
    reference_greedy,
    reference_logits,
    relative_error,
    some_tokens,
    write_checkpoint,
)
from support.devices import GPU, GPU_TILES, full, on

TRAITS = {
    "qwen2": {"num_attention_heads": 14, "hidden_size": 84, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 20},
}


@pytest.fixture(scope="module", params=TRAITS)
def qwen(request, tmp_path_factory):
    return write_checkpoint(
        tmp_path_factory.mktemp("qwen"), model_type=request.param, **TRAITS[request.param]
    )


@on("cpu", *map(full, ["interpreter", GPU_TILES, "cuda-double"]), GPU)
@pytest.mark.parametrize("fuse", [False, True])
def test_logits(device, qwen, fuse):
    tokens = some_tokens(4 if device.kind == "interpreter" else 78)
    ctx, rows = Context(load_on(device, qwen), n_ctx=78, n_ubatch=64, fuse=fuse), []
    for batch in (tokens[:-1], tokens[-1:]):
        ctx.decode(batch, outputs=[True] * len(batch))
        rows += ctx.get_logits()
    assert max(map(relative_error, rows, reference_logits(qwen, tokens))) <= 1e-4


def test_many_switches_at_once_give_the_greedy_tokens(device, qwen):
    options = {"launch": "graph", "fuse": True, "copy_stream": True, "stages": 2, "n_ubatch": 4}
    ctx, prompt, tokens = Context(load_on(device, qwen), sampler=Sampler(), **options), some_tokens(9), []
    ctx.decode(prompt)
    for _ in range(8):
        token = ctx.sampled_token()
        ctx.decode_sampled_token()
        tokens.append(token.wait())
    assert tokens == reference_greedy(qwen, prompt, 8)


@pytest.mark.parametrize("fuse", [full(False), True])
def test_quantized(device, qwen, fuse):
    ctx, tokens = Context(load_on(device, qwen, weights="int8"), fuse=fuse), some_tokens(9)
    ctx.decode(tokens[:8])
    ctx.decode(tokens[8:])
    assert 1e-4 < relative_error(ctx.get_logits_ith(-1), reference_logits(qwen, tokens)[-1]) < 0.05


@pytest.mark.parametrize("model_type", TRAITS)
@pytest.mark.parametrize(
    "stated",
    [
        {},
        {"sliding_window": 50, "use_sliding_window": False, "max_window_layers": 0},
        {"sliding_window": 50, "use_sliding_window": True, "max_window_layers": 2},
        {"sliding_window": 50, "use_sliding_window": True, "max_window_layers": 1},
        {"sliding_window": None, "use_sliding_window": True, "max_window_layers": 0},
        {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
    ],
    ids=str,
)
def test_a_window_counts_only_if_a_layer_uses_it(model_type, stated):
    ours = parse_config(SMALL | stated | {"model_type": model_type}, "config")
    theirs = AutoConfig.for_model(model_type, **SMALL | stated)
    assert ours.window == (theirs.sliding_window if "sliding_attention" in theirs.layer_types else None)
    assert ours.head_dim == getattr(theirs, "head_dim", 12)


def test_the_tokenizer_and_its_template(qwen):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("1", "2"), ("h", "e"), ("Ġ", "t"), ("Ġt", "he"), ("Ċ", "Ċ")]
    vocab = {piece: i for i, piece in enumerate([*alphabet, *map("".join, merges)])}
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n{% if enable_thinking is defined and not enable_thinking %}no{% endif %}"
    )
    extra = {"unk_token": None, "eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]}
    Qwen2Tokenizer(vocab, merges, chat_template=template, **extra).save_pretrained(qwen)
    ours, theirs = load_tokenizer(qwen), AutoTokenizer.from_pretrained(qwen)
    messages = [{"role": "user", "content": "He's the 123rd cafe\u0301.\n\n 你好"}]
    ids = ours.encode_chat(messages)
    assert ids == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert theirs.eos_token_id in ours.stop_ids
